#include "server/engine/store.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/registry.h"

static nd_status refuse_bound(const nd_buffer *buffer)
{
    if (!buffer->bound_to) return nd_ok();
    return nd_fail(ND_IN_USE, "\"%s\" is a parameter of the optimizer \"%s\"; delete that first",
                   buffer->name, buffer->bound_to);
}

static nd_status check_replaceable(const nd_buffer *old, const nd_spec *spec)
{
    if (!old || (!old->bound_to && !old->tensor.block->part) ||
        nd_spec_equal(&old->tensor.spec, spec))
        return nd_ok();
    return nd_fail(ND_IN_USE, "\"%.200s\" is %s, so it must stay %s %s; this is %s %s", old->name,
                   old->bound_to ? "a parameter of an optimizer" : "mappable",
                   nd_dtype_name(old->tensor.spec.dtype),
                   nd_shape_show(&old->tensor.spec.shape).text, nd_dtype_name(spec->dtype),
                   nd_shape_show(&spec->shape).text);
}

nd_status nd_store_check_options(nd_store_options options)
{
    if (options.ttl == 0 || !options.mappable) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "a mappable buffer never expires, so it cannot have a ttl");
}

static nd_status check_ttl(const nd_buffer *old, const nd_named_tensor *entry, double ttl)
{
    const bool bound = old && old->bound_to;
    const bool mappable = entry->tensor.block->part || (old && old->tensor.block->part);
    if (ttl == 0 || !(bound || mappable)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "\"%.200s\" is %s and never expires, so it cannot have a ttl",
                   entry->name, bound ? "a parameter of an optimizer" : "mappable");
}

/* Changes the entry's block to the one that its buffer will have. */
static nd_status find_home(nd_scratch *scratch, nd_named_tensor *entry, bool mappable)
{
    nd_buffer *old = nd_buffers_peek(&scratch->client->buffers, entry->name);
    nd_block **block = &entry->tensor.block;
    if (old && old->tensor.block->part) {
        if (old->tensor.block != *block)
            ND_TRY(nd_block_unshare(&old->tensor.block, scratch->stream));
        *block = old->tensor.block;
        return nd_ok();
    }
    if (!mappable || (*block)->part) return nd_ok();
    return nd_scratch_place(scratch, (*block)->bytes, ND_MAPPABLE, block);
}

static nd_status settle(nd_scratch *scratch, const nd_named_tensor *entries, nd_named_tensor *homes,
                        size_t count, nd_store_options options)
{
    nd_buffers *buffers = &scratch->client->buffers;
    for (size_t i = 0; i < count; i++) {
        homes[i] = entries[i];
        ND_TRY(find_home(scratch, &homes[i], options.mappable));
    }
    if (!options.waited) ND_TRY(nd_stream_wait(scratch->stream));
    ND_TRY(nd_buffers_store(buffers, homes, count, options.ttl));

    /* From here on, only a fault of the device can fail. */
    bool copied = false;
    for (size_t i = 0; i < count; i++) {
        const nd_block *source = entries[i].tensor.block, *home = homes[i].tensor.block;
        if (home == source) continue;
        ND_TRY(nd_stream_copy(scratch->stream, home->data, source->data, source->bytes));
        copied = true;
    }
    if (copied) ND_TRY(nd_stream_wait(scratch->stream));
    if (options.leaving) nd_buffers_remove(buffers, options.leaving);
    return nd_ok();
}

nd_status nd_store_commit(nd_scratch *scratch, const nd_named_tensor *entries, size_t count,
                          nd_store_options options)
{
    nd_buffers *buffers = &scratch->client->buffers;
    for (size_t i = 0; i < count; i++) {
        const nd_buffer *old = nd_buffers_peek(buffers, entries[i].name);
        ND_TRY(check_replaceable(old, &entries[i].tensor.spec));
        ND_TRY(check_ttl(old, &entries[i], options.ttl));
    }
    ND_TRY(nd_registry_seat(scratch->client));
    ND_TRY(nd_buffers_check_room(buffers, entries, count, options.leaving != NULL));

    nd_named_tensor *homes = calloc(count + 1, sizeof *homes);
    if (!homes) return nd_no_host_memory();
    const nd_status st = settle(scratch, entries, homes, count, options);
    free(homes);
    return st;
}

static nd_status make_contents(const nd_named_operand *item, bool mappable, nd_scratch *scratch,
                               nd_tensor *out)
{
    const nd_operand *operand = &item->operand;
    if (!nd_operand_is_given(operand)) {
        out->spec = operand->tensor.spec;
        /* Even a new part of a slab is cleared, since a process that maps it can write anywhere. */
        const bool in_slab = mappable && !nd_buffers_peek(&scratch->client->buffers, item->name);
        ND_TRY(nd_scratch_place(scratch, nd_spec_bytes(&out->spec),
                                in_slab ? ND_MAPPABLE : ND_RESIDENT, &out->block));
        return nd_stream_fill(scratch->stream, nd_tensor_data(out), 0, out->block->bytes);
    }
    nd_value value;
    ND_TRY(nd_operand_resolve(operand, scratch, &value));
    ND_TRY(nd_value_own(&value, scratch));
    *out = value.tensor;
    return nd_ok();
}

nd_status nd_store_put(nd_client *client, const nd_named_operand *items, size_t count,
                       nd_store_options options)
{
    nd_named_tensor *entries = calloc(count + 1, sizeof *entries);
    if (!entries) return nd_no_host_memory();

    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_ok();
    const char *at_fault = NULL;
    for (size_t i = 0; i < count && !st.code; i++) {
        entries[i].name = items[i].name;
        st = make_contents(&items[i], options.mappable, &scratch, &entries[i].tensor);
        at_fault = items[i].name;
    }
    if (!st.code)
        st = nd_store_commit(&scratch, entries, count, options);
    else if (count > 1)
        nd_status_locate(&st, "%s", at_fault);
    free(entries);
    return nd_scratch_end(&scratch, st);
}

nd_status nd_store_move(nd_client *client, const char *to, const char *from,
                        nd_store_options options)
{
    nd_buffer *source;
    ND_TRY(nd_buffers_use(&client->buffers, from, &source));
    if (strcmp(to, from)) {
        ND_TRY(refuse_bound(source));
        options.leaving = source;
    }
    /* The scratch keeps the block alive, in case the buffer gets another and is copied from it. */
    const nd_named_tensor entry = {to, source->tensor};
    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_holdings_add(&scratch.lent, nd_block_hold(entry.tensor.block));
    if (!st.code) st = nd_store_commit(&scratch, &entry, 1, options);
    return nd_scratch_end(&scratch, st);
}

nd_status nd_store_patch(nd_client *client, nd_buffer *buffer, uint64_t offset, uint64_t length,
                         const nd_holdings *pieces)
{
    ND_TRY(nd_buffer_check_range(buffer, offset, length));
    if (length == 0) return nd_ok();
    ND_TRY(nd_block_unshare(&buffer->tensor.block, client->stream));
    nd_buffers_changed(&client->buffers, buffer);

    nd_scratch scratch = nd_scratch_begin(client);
    nd_status st = nd_ok();
    char *dst = (char *)nd_tensor_data(&buffer->tensor) + offset;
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
    ND_TRY(refuse_bound(buffer));
    nd_buffers_remove(&client->buffers, buffer);
    return nd_ok();
}
