#include "server/optim/keeper.h"

#include "kernels/elementwise/elementwise.h"

unsigned nd_keeper_has(const nd_keeper *keeper)
{
    unsigned arrays = 0;
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (keeper->arrays[array]) arrays |= 1u << array;
    return arrays;
}

unsigned nd_keeper_uses(const nd_keeper *keeper, const nd_hyper *hyper)
{
    const bool master =
        keeper->definition->settings[ND_SET_MASTER].flag && keeper->spec.dtype != ND_F32;
    return keeper->keeping->uses(keeper, hyper) | (unsigned)master << ND_MASTER_ARRAY;
}

unsigned nd_keeper_starts_blank(const nd_keeper *keeper)
{
    return keeper->keeping->starts_blank ? keeper->keeping->starts_blank(keeper) : 0;
}

nd_array_form nd_keeper_form(const nd_keeper *keeper, int array)
{
    if (array == ND_MASTER_ARRAY) return (nd_array_form){"master", {ND_F32, keeper->spec.shape}};
    return keeper->keeping->form(keeper, array);
}

nd_status nd_keeper_require(const nd_keeper *keeper, unsigned arrays)
{
    const unsigned missing = arrays & ~nd_keeper_has(keeper);
    if (!missing) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the state file lacks \"%s:%s\"", keeper->name,
                   nd_keeper_form(keeper, __builtin_ctz(missing)).name);
}

static nd_placement placement_of(const nd_keeper *keeper)
{
    return keeper->definition->settings[ND_SET_PAGED].flag ? ND_PAGED : ND_RESIDENT;
}

static nd_status allocate(nd_keeper *keeper, int array, nd_scratch *scratch)
{
    const nd_array_form form = nd_keeper_form(keeper, array);
    nd_block *block;
    ND_TRY(nd_shape_check(&form.spec.shape));
    ND_TRY(nd_scratch_place(scratch, nd_spec_bytes(&form.spec), placement_of(keeper), &block));
    keeper->arrays[array] = nd_block_hold(block);
    return nd_ok();
}

nd_status nd_keeper_reserve(nd_keeper *keeper, unsigned arrays, nd_scratch *scratch)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1) || keeper->arrays[array]) continue;
        ND_TRY(allocate(keeper, array, scratch));
        keeper->unstarted |= 1u << array;
    }
    return nd_ok();
}

static nd_status start_array(const nd_keeper *keeper, int array, const nd_block *weights,
                             nd_scratch *scratch)
{
    const nd_block *block = keeper->arrays[array];
    if (!block->bytes) return nd_ok();
    if (array == ND_MASTER_ARRAY) {
        const nd_cast_task widen = {ND_F32, keeper->spec.dtype, keeper->count, block->data,
                                    weights->data};
        return nd_elementwise_for(scratch->device)->cast(scratch->stream, &widen);
    }
    if (keeper->keeping->start) return keeper->keeping->start(keeper, array, scratch);
    return nd_stream_fill(scratch->stream, block->data, 0, block->bytes);
}

nd_status nd_keeper_start(nd_keeper *keeper, const nd_block *weights, nd_scratch *scratch)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++)
        if (keeper->unstarted >> array & 1) ND_TRY(start_array(keeper, array, weights, scratch));
    keeper->blank |= nd_keeper_starts_blank(keeper) & keeper->unstarted;
    keeper->unstarted = 0;
    return nd_ok();
}

nd_status nd_keeper_adopt(nd_keeper *keeper, int array, nd_block *block, nd_scratch *scratch)
{
    if (block->placement == placement_of(keeper)) {
        keeper->arrays[array] = nd_block_hold(block);
        return nd_ok();
    }
    ND_TRY(allocate(keeper, array, scratch));
    if (!block->bytes) return nd_ok();
    return nd_stream_copy(scratch->stream, nd_keeper_data(keeper, array), block->data,
                          block->bytes);
}

void nd_keeper_drop(nd_keeper *keeper, unsigned arrays)
{
    for (int array = 0; array < ND_ARRAY_COUNT; array++) {
        if (!(arrays >> array & 1)) continue;
        nd_block_drop(keeper->arrays[array]);
        keeper->arrays[array] = NULL;
    }
    keeper->blank &= ~arrays;
    keeper->unstarted &= ~arrays;
}
