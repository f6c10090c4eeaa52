#include "server/optim/state.h"

#include "kernels/elementwise/elementwise.h"

unsigned nd_state_has(const nd_state *state)
{
    unsigned arrays = 0;
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (state->arrays[array]) arrays |= 1u << array;
    return arrays;
}

unsigned nd_state_uses(const nd_state *state, const nd_settled *hyper)
{
    const bool master = state->settings[ND_SET_MASTER].flag && state->spec.dtype != ND_F32;
    return state->layout->uses(state, hyper) | (unsigned)master << ND_MASTER_ARRAY;
}

unsigned nd_state_starts_blank(const nd_state *state)
{
    return state->layout->starts_blank ? state->layout->starts_blank(state) : 0;
}

nd_array_form nd_state_form(const nd_state *state, int array)
{
    if (array == ND_MASTER_ARRAY) return (nd_array_form){"master", {ND_F32, state->spec.shape}};
    return state->layout->form(state, array);
}

nd_status nd_state_require(const nd_state *state, unsigned arrays)
{
    const unsigned missing = arrays & ~nd_state_has(state);
    if (!missing) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the state file lacks \"%s:%s\"", state->name,
                   nd_state_form(state, __builtin_ctz(missing)).name);
}

static nd_placement placement_of(const nd_state *state)
{
    return state->settings[ND_SET_PAGED].flag ? ND_PAGED : ND_RESIDENT;
}

static nd_status allocate(nd_state *state, int array, nd_scratch *scratch)
{
    const nd_array_form form = nd_state_form(state, array);
    nd_block *block;
    ND_TRY(nd_shape_check(&form.spec.shape));
    ND_TRY(nd_scratch_place(scratch, nd_spec_bytes(&form.spec), placement_of(state), &block));
    state->arrays[array] = nd_block_hold(block);
    return nd_ok();
}

nd_status nd_state_reserve(nd_state *state, unsigned arrays, nd_scratch *scratch)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1) || state->arrays[array]) continue;
        ND_TRY(allocate(state, array, scratch));
        state->unstarted |= 1u << array;
    }
    return nd_ok();
}

static nd_status start_array(const nd_state *state, int array, nd_scratch *scratch)
{
    const nd_block *block = state->arrays[array];
    if (!block->bytes) return nd_ok();
    if (array == ND_MASTER_ARRAY) {
        const nd_cast_task widen = {ND_F32, state->spec.dtype, state->count, block->data,
                                    nd_tensor_data(&state->buffer->tensor)};
        return nd_elementwise_for(scratch->device)->cast(scratch->stream, &widen);
    }
    if (state->layout->start) return state->layout->start(state, array, scratch);
    return nd_stream_fill(scratch->stream, block->data, 0, block->bytes);
}

nd_status nd_state_start(nd_state *state, nd_scratch *scratch)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (state->unstarted >> array & 1) ND_TRY(start_array(state, array, scratch));
    state->blank |= nd_state_starts_blank(state) & state->unstarted;
    state->unstarted = 0;
    return nd_ok();
}

nd_status nd_state_adopt(nd_state *state, int array, nd_block *block, nd_scratch *scratch)
{
    if (block->placement == placement_of(state)) {
        state->arrays[array] = nd_block_hold(block);
        return nd_ok();
    }
    ND_TRY(allocate(state, array, scratch));
    return nd_stream_copy(scratch->stream, nd_state_data(state, array), block->data, block->bytes);
}

void nd_state_drop(nd_state *state, unsigned arrays)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1)) continue;
        nd_block_drop(state->arrays[array]);
        state->arrays[array] = NULL;
    }
    state->blank &= ~arrays;
    state->unstarted &= ~arrays;
    state->added &= ~arrays;
}
