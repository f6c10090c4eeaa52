/* The dry run and the step itself, which are the same work up to what they keep of it.
 *
 * Mapping: a thread block takes a chunk, and a warp a block of state at a time (passes.cuh), so
 *          the block's scales are reductions within the warp. Each rule has its own kernels;
 *          types and kinds of state are branches that a whole thread block takes together.
 * Traffic: each array is read once and written once: for adam on f32, 28 bytes an element with f32
 *          state and 16 with 8-bit state. The dry run reads them once more.
 * Bound:   memory, but for 8-bit state on 16-bit parameters, where it is arithmetic. */
#include "kernels/optim/first_order/cuda/passes.cuh"

namespace nd::optim
{
namespace
{

/* Leaves a thread 80 registers. With fewer it spills much, and with more too few warps run. */
constexpr int resident_blocks = 6;

/* What a thread block keeps in shared memory. */
struct context {
    nd_step_entry entry;
    nd_dynamic_book books[2];

    __device__ const nd_dynamic_book *book(int array) const
    {
        return &books[entry.is_unsigned[array]];
    }
};

template <typename Word, typename T>
__device__ void copy_together(T &to, const T &from)
{
    static_assert(alignof(T) >= sizeof(Word));
    for (unsigned i = threadIdx.x; i < sizeof(T) / sizeof(Word); i += threads)
        reinterpret_cast<Word *>(&to)[i] = reinterpret_cast<const Word *>(&from)[i];
}

__device__ void fill(context &c, const nd_plan &plan, const nd_step_entry &entry)
{
    copy_together<uint64_t>(c.entry, entry);
    if (entry.tensor.kind != ND_STATE_FP32) {
        copy_together<uint4>(c.books[0], plan.books[0]);
        copy_together<uint4>(c.books[1], plan.books[1]);
    }
    __syncthreads();
}

struct values {
    floats grads, weights, arrays[ND_MAX_STATE_ARRAYS], directions;
};

/* State arrays that a rule never has cost it no registers. */
template <nd_rule Rule>
constexpr int most_arrays =
    Rule == ND_RULE_MOMENTUM || Rule == ND_RULE_ADAGRAD || Rule == ND_RULE_LION
        ? 1
        : ND_MAX_STATE_ARRAYS;

__device__ floats weights_of(nd_dtype dtype, floats params, const floats &masters)
{
    const floats rounded = unpack(dtype, pack(dtype, masters));
    for (int i = 0; i < share_size; i++)
        params.at[i] = nd_weight_of(params.at[i], masters.at[i], rounded.at[i]);
    return params;
}

template <bool Whole>
__device__ floats decode(const nd_dynamic_book *book, nd_role role, const packed &codes,
                         float scale, share<Whole> mine)
{
    floats out;
    if (nd_is_wide(role, scale)) {
        const nd_wide_format format = nd_wide_format_of(role, scale);
        for (int i = 0; i < share_size; i++)
            out.at[i] = mine.holds(i) ? nd_decode_wide(format, codes.get<uint8_t>(i)) : 0;
    } else {
        for (int i = 0; i < share_size; i++)
            out.at[i] = mine.holds(i) ? nd_decode_by_book(book, codes.get<uint8_t>(i), scale) : 0;
    }
    return out;
}

template <nd_rule Rule, bool Coded, bool Whole>
__device__ values load(const context &c, share<Whole> mine, bool settled)
{
    const nd_step_tensor &t = c.entry.tensor;
    const packed grads = mine.load_floats(t.grad_dtype, t.grad);
    const packed params = t.dtype == ND_F32 ? mine.template load<uint32_t>(t.param)
                                            : mine.template load<uint16_t>(t.param);
    const packed masters = t.master ? mine.template load<uint32_t>(t.master) : packed{};
    packed arrays[most_arrays<Rule>] = {};
    float absmax[most_arrays<Rule>] = {};
    for (int s = 0; s < most_arrays<Rule>; s++) {
        if (!t.arrays[s]) continue;
        arrays[s] = mine.template load<std::conditional_t<Coded, uint8_t, uint32_t>>(t.arrays[s]);
        if (Coded) absmax[s] = nd_stored_absmax(&c.entry, s, mine.block_start, settled);
    }

    values v{unpack(t.grad_dtype, grads), unpack(t.dtype, params)};
    if (t.master) v.weights = weights_of(t.dtype, v.weights, unpack(ND_F32, masters));
#pragma unroll
    for (int s = 0; s < most_arrays<Rule>; s++) {
        if (!Coded)
            v.arrays[s] = unpack(ND_F32, arrays[s]);
        else if (t.arrays[s])
            v.arrays[s] = decode(c.book(s), nd_role_of(Rule, s), arrays[s], absmax[s], mine);
    }
    return v;
}

/* Elements past the end stay 0, and so count for nothing in norms and scales. */
template <nd_rule Rule, bool Coded, bool Whole>
__device__ void step(const context &c, share<Whole> mine, values &v)
{
    const nd_coefficients coefficients = c.entry.coefficients;
#pragma unroll
    for (int i = 0; i < share_size; i++) {
        if (!mine.holds(i)) continue;
        const nd_element_state state{{v.arrays[0].at[i], v.arrays[1].at[i], v.arrays[2].at[i]}};
        const nd_stepped out =
            nd_step_element(Rule, &coefficients, Coded, v.grads.at[i], v.weights.at[i], state);
        v.weights.at[i] = out.weight;
        v.directions.at[i] = out.direction;
        for (int s = 0; s < ND_MAX_STATE_ARRAYS; s++)
            v.arrays[s].at[i] = out.state.at[s];
    }
}

__device__ float widen_absmax(float absmax, const floats &state)
{
    for (const float x : state.at)
        absmax = fmaxf(absmax, fabsf(x));
    return absmax;
}

template <nd_rule Rule>
__device__ uint32_t widen_smallness(uint32_t smallness, const values &v)
{
    for (int i = 0; nd_has_square(Rule) && i < share_size; i++)
        smallness = max(smallness, nd_smallness(v.arrays[nd_array_of_square(Rule)].at[i]));
    return smallness;
}

/* Finds and stores a block's new scale. A static one is there already. */
__device__ float renew_scale(const context &c, nd_role role, int array, int64_t block_start,
                             const floats &state, uint32_t smallness)
{
    const nd_step_tensor &t = c.entry.tensor;
    if (t.kind == ND_STATE_STATIC8) return *nd_scales_of(&t, array);
    const uint32_t most = warp_max(__float_as_uint(widen_absmax(0, state)));
    const float scale = nd_choose_scale(&c.entry.coding, role, __uint_as_float(most), smallness);
    if (threadIdx.x % warp_size == 0)
        nd_scales_of(&t, array)[static_cast<uint64_t>(block_start) / ND_STATE_BLOCK] = scale;
    return scale;
}

template <typename Encoder>
__device__ packed codes_of(Encoder code_at)
{
    packed codes{};
#pragma unroll
    for (int i = 0; i < share_size; i++)
        codes.put<uint8_t>(i, code_at(i));
    return codes;
}

template <bool Whole>
__device__ packed encode(const context &c, nd_role role, int array, const floats &state,
                         float scale, share<Whole> mine)
{
    const uint32_t phase =
        nd_dither(c.entry.coding.phase, static_cast<uint32_t>(mine.block_start) + mine.place(0));
    const auto dither = [&](int i) { return nd_dither(phase, mine.offset(i)); };
    if (nd_is_wide(role, scale)) {
        const nd_wide_format format = nd_wide_format_of(role, scale);
        return codes_of(
            [&](int i) { return nd_encode_wide(format, role, state.at[i], dither(i)); });
    }
    const nd_dynamic_book *book = c.book(array);
    const float inverse = nd_inverse_scale(scale);
    if (nd_is_dithered(&c.entry.coding, role))
        return codes_of(
            [&](int i) { return nd_dithered_dynamic(book, state.at[i] * inverse, dither(i)); });
    return codes_of([&](int i) { return nd_nearest_dynamic(book, state.at[i] * inverse); });
}

template <nd_rule Rule, bool Coded, bool Whole>
__device__ void store(const context &c, share<Whole> mine, const values &v)
{
    const nd_step_tensor &t = c.entry.tensor;
    if (t.dtype != ND_F32) mine.template store<uint16_t>(t.param, pack(t.dtype, v.weights));
    if (void *home = t.dtype == ND_F32 ? t.param : t.master)
        mine.template store<uint32_t>(home, pack(ND_F32, v.weights));
    const uint32_t smallness =
        Coded && nd_has_square(Rule) ? warp_max(widen_smallness<Rule>(0, v)) : 0;
#pragma unroll
    for (int s = 0; s < most_arrays<Rule>; s++) {
        if (!t.arrays[s]) continue;
        if constexpr (Coded) {
            const nd_role role = nd_role_of(Rule, s);
            const float scale = renew_scale(c, role, s, mine.block_start, v.arrays[s], smallness);
            mine.template store<uint8_t>(t.arrays[s], encode(c, role, s, v.arrays[s], scale, mine));
        } else {
            mine.template store<uint32_t>(t.arrays[s], pack(ND_F32, v.arrays[s]));
        }
    }
}

template <nd_rule Rule, bool Coded>
__device__ nd_dry_run dry_run_chunk(const context &c, const nd_chunk &chunk)
{
    nd_dry_run found{};
    for_each_share(chunk, [&](auto mine) {
        values v = load<Rule, Coded>(c, mine, false);
        found.weight_squares = add_squares(found.weight_squares, v.weights);
        step<Rule, Coded>(c, mine, v);
        found.direction_squares = add_squares(found.direction_squares, v.directions);
        for (int s = 0; Coded && s < most_arrays<Rule>; s++)
            found.absmax[s] = widen_absmax(found.absmax[s], v.arrays[s]);
        if (Coded) found.smallness = widen_smallness<Rule>(found.smallness, v);
    });
    return found;
}

template <nd_rule Rule, bool Coded>
__device__ void apply_chunk(const context &c, const nd_chunk &chunk)
{
    for_each_share(chunk, [&](auto mine) {
        values v = load<Rule, Coded>(c, mine, true);
        step<Rule, Coded>(c, mine, v);
        store<Rule, Coded>(c, mine, v);
    });
}

template <nd_rule Rule, bool Applies>
__global__ __launch_bounds__(threads, resident_blocks) void update_chunks(nd_plan plan)
{
    __shared__ context c;
    if (!plan.chunks || nd_is_refused(&plan)) return;
    const nd_chunk chunk = nd_find_chunk(&plan, chunk_size, blockIdx.x);
    if (!Applies && !chunk.entry->has_dry_run) return;
    fill(c, plan, *chunk.entry);
    const bool coded = c.entry.tensor.kind != ND_STATE_FP32;
    if constexpr (Applies) {
        coded ? apply_chunk<Rule, true>(c, chunk) : apply_chunk<Rule, false>(c, chunk);
    } else {
        const nd_dry_run found = join_block<nd_join_dry_runs>(
            coded ? dry_run_chunk<Rule, true>(c, chunk) : dry_run_chunk<Rule, false>(c, chunk));
        if (threadIdx.x == 0) plan.findings[blockIdx.x] = found;
    }
}

__global__ void settle_tensors(nd_plan plan)
{
    nd_step_entry &entry = plan.entries[blockIdx.x];
    if (!entry.has_dry_run || nd_is_refused(&plan)) return;
    const nd_dry_run all = join_chunks<nd_join_dry_runs>(entry, plan.findings);
    if (threadIdx.x == 0) nd_settle_dry_run(plan.rule, &entry, all);
}

template <bool Applies>
nd_status update(nd_stream *stream, const nd_plan &plan)
{
    return with_constant<ND_RULE_MOMENTUM, ND_RULE_ADAM, ND_RULE_RMSPROP, ND_RULE_ADAGRAD,
                         ND_RULE_LION, ND_RULE_ADEMAMIX>(plan.rule, [&](auto rule) {
        return launch<update_chunks<decltype(rule)::value, Applies>>(stream,
                                                                     block_each(plan.chunks), plan);
    });
}

} // namespace

nd_status dry_run(nd_stream *stream, const nd_plan &plan)
{
    ND_TRY(update<false>(stream, plan));
    return launch<settle_tensors>(stream, block_each(plan.count), plan);
}

nd_status apply(nd_stream *stream, const nd_plan &plan)
{
    return update<true>(stream, plan);
}

} // namespace nd::optim
