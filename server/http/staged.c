#include "server/http/staged.h"

#include <inttypes.h>

/* ---- Bodies ---- */

static nd_status take(nd_staged_data *data, uint64_t bytes, uint64_t *at)
{
    *at = bytes ? nd_area_align(data->taken) : data->taken;
    if (*at > data->bytes || bytes > data->bytes - *at)
        return nd_fail(ND_BAD_REQUEST,
                       "X-Numd-Staged-Bytes is %" PRIu64 ", but a tensor of %" PRIu64
                       " bytes starts at %" PRIu64,
                       data->bytes, bytes, *at);
    data->taken = *at + bytes;
    return nd_ok();
}

nd_status nd_staged_borrow(nd_staged_data *data, nd_heap *heap, uint64_t bytes, nd_block **out)
{
    char *start = nd_area_device_data(data->area);
    uint64_t at;
    *out = NULL;
    if (!start) return nd_ok();
    ND_TRY(take(data, bytes, &at));
    return nd_block_in_area(heap, start + at, bytes, out);
}

nd_status nd_staged_copy(nd_staged_data *data, nd_block *block)
{
    uint64_t at;
    ND_TRY(take(data, block->bytes, &at));
    return nd_area_read(data->area, at, block);
}

nd_status nd_staged_finish(nd_staged_data *data)
{
    ND_TRY(nd_area_wait(data->area));
    if (data->bytes <= nd_area_align(data->taken)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "X-Numd-Staged-Bytes is %" PRIu64 ", but the tensors end at %" PRIu64,
                   data->bytes, data->taken);
}

nd_room nd_staged_room(const nd_staged_data *data, const nd_area *area)
{
    char *start = area ? nd_area_device_data(area) : NULL;
    const uint64_t used = nd_area_align(data->bytes);
    return start ? (nd_room){start + used, nd_area_bytes(area) - used} : (nd_room){0};
}

/* ---- Replies ---- */

static bool is_in_area(const nd_encoder_range *range)
{
    return ((const nd_block *)range->handle)->placement == ND_STAGED;
}

/* The tensors overwrite the inputs, unless a kernel has left one of them in the area. They then
 * start with that one if it is the first, and otherwise after it. */
static uint64_t find_start(const nd_area *area, const nd_encoder *encoder)
{
    nd_encoder_range range;
    for (size_t i = 0; nd_encoder_get_range(encoder, i, &range); i++) {
        if (!is_in_area(&range)) continue;
        const nd_block *block = range.handle;
        const uint64_t at = (uint64_t)((char *)block->data - nd_area_device_data(area));
        return i == 0 && range.offset == 0 ? at : nd_area_align(at + block->bytes);
    }
    return 0;
}

static bool fits(const nd_area *area, const nd_encoder *encoder, uint64_t at)
{
    nd_encoder_range range;
    for (size_t i = 0; nd_encoder_get_range(encoder, i, &range); i++) {
        if (range.length > nd_area_bytes(area) - at) return false;
        at = nd_area_align(at + range.length);
    }
    return true;
}

/* The reply is outside its client's turn, in which a writer may move the block's bytes aside. */
static nd_status write_range(nd_area *area, uint64_t at, const nd_encoder_range *range)
{
    nd_block *block = (nd_block *)range->handle;
    pthread_rwlock_rdlock(&block->moving);
    const nd_status st = nd_area_write(area, at, block, range->offset, range->length);
    const nd_status waited = nd_area_wait(area);
    pthread_rwlock_unlock(&block->moving);
    return st.code ? st : waited;
}

nd_status nd_stage_reply(nd_area *area, nd_encoder *encoder, uint64_t *offset)
{
    *offset = ND_NOT_STAGED;
    if (!nd_encoder_has_only_ranges(encoder)) return nd_ok();
    const uint64_t start = find_start(area, encoder);
    if (!fits(area, encoder, start)) return nd_ok();

    uint64_t at = start;
    nd_encoder_range range;
    for (size_t i = 0; nd_encoder_get_range(encoder, i, &range); i++) {
        const bool is_in_place = i == 0 && is_in_area(&range) && range.offset == 0;
        if (!is_in_place) ND_TRY(write_range(area, at, &range));
        at = nd_area_align(at + range.length);
    }
    nd_encoder_drop_ranges(encoder);
    *offset = start;
    return nd_ok();
}
