#include "server/engine/scratch.h"

#include <string.h>

nd_scratch nd_scratch_begin(nd_client *client)
{
    return (nd_scratch){.client = client,
                        .heap = &client->heap,
                        .stream = client->stream,
                        .device = client->stream->device,
                        .placement = ND_RESIDENT};
}

nd_scratch nd_scratch_begin_on_host(nd_client *client, nd_stream *stream)
{
    return (nd_scratch){client, &client->heap, stream, stream->device, ND_HOSTED};
}

nd_status nd_scratch_end(nd_scratch *scratch, nd_status st)
{
    const nd_status waited = nd_scratch_rewind(scratch, 0);
    return st.code ? st : waited;
}

void nd_scratch_release(nd_scratch *scratch)
{
    nd_holdings_trim(&scratch->lent, 0);
}

/* Only on the device: the host writes to pinned blocks without regard to the stream's order. */
static nd_block *lend_again(nd_scratch *scratch, uint64_t bytes)
{
    nd_block **blocks = scratch->lent.blocks;
    for (size_t i = scratch->earlier; i-- > 0;) {
        nd_block *block = blocks[i];
        if (block->bytes != bytes || block->placement != ND_RESIDENT || nd_block_is_shared(block))
            continue;
        blocks[i] = blocks[--scratch->earlier];
        return blocks[scratch->earlier] = block;
    }
    return NULL;
}

nd_status nd_scratch_new_block(nd_scratch *scratch, uint64_t bytes, nd_placement placement,
                               nd_block **out)
{
    return nd_block_new(scratch->heap, bytes,
                        scratch->placement == ND_HOSTED ? ND_HOSTED : placement, out);
}

nd_status nd_scratch_place(nd_scratch *scratch, uint64_t bytes, nd_placement placement,
                           nd_block **out)
{
    nd_heap *heap = scratch->heap;
    if (placement == ND_RESIDENT && bytes && (*out = lend_again(scratch, bytes))) return nd_ok();
    ND_TRY(placement == ND_MAPPABLE ? nd_block_new_mappable(heap, scratch->stream, bytes, NULL, out)
                                    : nd_scratch_new_block(scratch, bytes, placement, out));
    return nd_holdings_add(&scratch->lent, *out);
}

nd_status nd_scratch_block(nd_scratch *scratch, uint64_t bytes, nd_block **out)
{
    return nd_scratch_place(scratch, bytes, scratch->placement, out);
}

nd_status nd_scratch_tensor(nd_scratch *scratch, const nd_spec *spec, nd_tensor *out)
{
    *out = (nd_tensor){*spec};
    return nd_scratch_block(scratch, nd_spec_bytes(spec), &out->block);
}

nd_status nd_scratch_alarms(nd_scratch *scratch, size_t bytes, nd_block **out)
{
    ND_TRY(nd_scratch_place(scratch, bytes, ND_PINNED, out));
    if (!(*out)->on_host) return nd_stream_fill(scratch->stream, (*out)->data, 0, bytes);
    memset((*out)->data, 0, bytes);
    return nd_ok();
}

size_t nd_scratch_mark(const nd_scratch *scratch)
{
    return scratch->lent.count;
}

nd_status nd_scratch_rewind(nd_scratch *scratch, size_t mark)
{
    const nd_status st = nd_stream_wait(scratch->stream);
    nd_holdings_trim(&scratch->lent, mark);
    return st;
}
