#include "server/ops/store.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static nd_status check_absent(nd_client *client, const char *name, nd_store_options options)
{
    if (!options.create_only || !nd_buffers_peek(&client->buffers, name)) return nd_ok();
    return nd_fail(ND_EXISTS, "the buffer \"%s\" exists, and If-None-Match forbids replacing it",
                   name);
}

nd_status nd_store_commit(nd_scratch *scratch, const nd_entry *entries, size_t count,
                          nd_store_options options)
{
    nd_buffers *buffers = &scratch->client->buffers;
    ND_TRY(nd_buffers_check_room(buffers, entries, count, 0));
    ND_TRY(nd_stream_wait(scratch->stream));
    return nd_buffers_store(buffers, entries, count, options.ttl);
}

static nd_status make_contents(const nd_operand *operand, nd_scratch *scratch, nd_tensor *out)
{
    if (!nd_operand_is_given(operand)) {
        ND_TRY(nd_scratch_tensor(scratch, &operand->tensor.spec, out));
        return nd_stream_fill(scratch->stream, out->block->data, 0, out->block->bytes);
    }
    nd_value value;
    ND_TRY(nd_operand_resolve(operand, scratch, &value));
    ND_TRY(nd_value_own(&value, scratch));
    *out = value.tensor;
    return nd_ok();
}

nd_status nd_store_put(nd_client *client, nd_named_operand *items, size_t count,
                       nd_store_options options)
{
    for (size_t i = 0; i < count; i++)
        ND_TRY(check_absent(client, items[i].name, options));
    nd_entry *entries = calloc(count + 1, sizeof *entries);
    if (!entries) return nd_no_host_memory();

    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_ok();
    for (size_t i = 0; i < count && !st.code; i++) {
        entries[i].name = items[i].name;
        st = make_contents(&items[i].operand, &scratch, &entries[i].tensor);
        if (count > 1) nd_status_locate(&st, "%s", items[i].name);
        items[i].operand.tensor.spec = entries[i].tensor.spec;
    }
    if (!st.code) st = nd_store_commit(&scratch, entries, count, options);
    free(entries);
    return nd_scratch_end(&scratch, st);
}

nd_status nd_store_move(nd_client *client, const char *to, const char *from,
                        nd_store_options options)
{
    nd_buffers *buffers = &client->buffers;
    nd_buffer *source;
    ND_TRY(nd_buffers_use(buffers, from, &source));
    ND_TRY(check_absent(client, to, options));

    const bool renamed = strcmp(to, from) != 0;
    const nd_entry entry = {to, source->tensor};
    ND_TRY(nd_buffers_check_room(buffers, &entry, 1, renamed));
    ND_TRY(nd_buffers_store(buffers, &entry, 1, options.ttl));
    if (renamed) nd_buffers_remove(buffers, source);
    return nd_ok();
}

nd_status nd_store_patch(nd_client *client, nd_buffer *buffer, uint64_t offset, uint64_t length,
                         const nd_holdings *pieces)
{
    const uint64_t size = buffer->tensor.block->bytes;
    if (offset > size || length > size - offset)
        return nd_fail(ND_BAD_ARGUMENT,
                       "%" PRIu64 " bytes at offset %" PRIu64
                       " run past the end of \"%s\", which has %" PRIu64,
                       length, offset, buffer->name, size);
    if (length == 0) return nd_ok();
    ND_TRY(nd_block_unshare(&buffer->tensor.block, client->stream));
    nd_buffers_changed(&client->buffers, buffer);

    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_ok();
    char *dst = (char *)buffer->tensor.block->data + offset;
    for (size_t i = 0; i < pieces->count && !st.code; i++) {
        const uint64_t bytes = ND_MIN(pieces->blocks[i]->bytes, length);
        st = nd_stream_copy(scratch.stream, dst, pieces->blocks[i]->data, bytes);
        dst += bytes;
        length -= bytes;
    }
    return nd_scratch_end(&scratch, st);
}

nd_status nd_store_delete(nd_client *client, nd_buffer *buffer)
{
    nd_buffers_remove(&client->buffers, buffer);
    return nd_ok();
}
