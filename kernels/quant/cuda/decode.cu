/* Mapping: a run is the elements that fill 16 bytes of y. A block has one short tile, since
 *          writes are quickest when they advance through y together. Thread t takes runs t and
 *          t+256, and loads their codes and scales before it decodes either.
 * Traffic: the codes are read once, and y is written once, 512 adjacent bytes by each warp.
 * Bound:   memory. The values are in shared memory, where sixteen never conflict and 256 cost at
 *          most about three turns a warp. */
#include "kernels/quant/cuda/tiles.cuh"

namespace nd::quant
{
namespace
{

constexpr int runs_per_thread = 2, runs_per_tile = threads * runs_per_thread;

template <nd_dtype Dtype>
constexpr int run_size = Dtype == ND_F32 ? 4 : 8;

/* The codes of a run, in one load. */
template <int Bytes>
using code_word =
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>;

template <nd_dtype Dtype>
__device__ uint4 narrow(const float (&run)[run_size<Dtype>])
{
    uint32_t words[4];
    for (int w = 0; w < 4; w++) {
        if constexpr (Dtype == ND_F32) {
            words[w] = nd_f32_bits(run[w]);
        } else if constexpr (Dtype == ND_F16) {
            const __half2_raw pair = __floats2half2_rn(run[2 * w], run[2 * w + 1]);
            memcpy(&words[w], &pair, sizeof pair);
        } else {
            const __nv_bfloat162_raw pair = __floats2bfloat162_rn(run[2 * w], run[2 * w + 1]);
            memcpy(&words[w], &pair, sizeof pair);
        }
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

/* A thread's runs of one tile, from first on. Any that are not below runs load the last again, so
 * that no branch comes between the loads. */
template <nd_dtype Dtype, int Bits>
__device__ void decode_runs(const nd_quantized &from, const float *values, unsigned first,
                            unsigned runs, uint4 *y)
{
    constexpr int size = run_size<Dtype>, per_byte = 8 / Bits;
    using word = code_word<size / per_byte>;
    word codes[runs_per_thread];
    float scales[runs_per_thread];
#pragma unroll
    for (int k = 0; k < runs_per_thread; k++) {
        const unsigned run = min(first + k * threads, runs - 1), start = run * size;
        codes[k] = reinterpret_cast<const word *>(from.codes)[run];
        scales[k] = nd_quantized_scale(&from, start);
    }
#pragma unroll
    for (int k = 0; k < runs_per_thread; k++) {
        float run[size];
        for (int j = 0; j < size; j++) {
            const int place = j ^ (per_byte - 1); /* a byte's high half comes first */
            run[j] = values[codes[k] >> place * Bits & ((1 << Bits) - 1)] * scales[k];
        }
        if (first + k * threads < runs) __stcs(&y[first + k * threads], narrow<Dtype>(run));
    }
}

template <nd_dtype Dtype, int Bits>
__global__ void __launch_bounds__(threads) decode_kernel(nd_quantized from, void *y)
{
    static_assert(1 << Bits <= threads);
    __shared__ float values[1 << Bits];
    const int thread = static_cast<int>(threadIdx.x);
    if (thread < 1 << Bits) values[thread] = nd_quantized_value(&from, thread);
    __syncthreads();

    const auto runs = static_cast<unsigned>(from.count) / run_size<Dtype>;
    const unsigned first = blockIdx.x * runs_per_tile + thread;
    if (first < runs) decode_runs<Dtype, Bits>(from, values, first, runs, static_cast<uint4 *>(y));
    const int64_t left_over = int64_t{runs} * run_size<Dtype> + grid_index();
    if (left_over < from.count)
        nd_store_f32(Dtype, y, left_over, nd_quantized_element(&from, left_over));
}

} // namespace

nd_status decode(nd_stream *stream, const nd_quantized *from, nd_dtype dtype, void *y)
{
    return with_dtype(dtype, [&](auto element) {
        constexpr nd_dtype Dtype = dtype_of<decltype(element)>;
        return for_chunks(from->count, elements_per_launch, [&](int64_t first, int64_t count) {
            const nd_quantized part = nd_quantized_part(*from, first, count);
            const int64_t tiles = nd_ceil_div(part.count, int64_t{runs_per_tile} * run_size<Dtype>);
            const launch_shape shape{static_cast<unsigned>(tiles), threads};
            void *out = static_cast<char *>(y) + first * nd_dtype_size(Dtype);
            return part.format == ND_DYNAMIC8
                       ? launch<decode_kernel<Dtype, 8>>(stream, shape, part, out)
                       : launch<decode_kernel<Dtype, 4>>(stream, shape, part, out);
        });
    });
}

} // namespace nd::quant
