#include "server/core/buffers.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

void nd_buffers_open(nd_buffers *buffers, size_t limit, nd_account *records)
{
    *buffers = (nd_buffers){
        .limit = limit, .records = records, .epoch = nd_id_new(), .next_expiry = INFINITY};
}

nd_buffer *nd_buffers_peek(nd_buffers *buffers, const char *name)
{
    return nd_index_find(&buffers->names, name);
}

void nd_buffer_touch(nd_buffer *buffer)
{
    if (buffer->ttl > 0) buffer->used_at = nd_now();
}

nd_status nd_buffers_use(nd_buffers *buffers, const char *name, nd_buffer **out)
{
    *out = nd_buffers_peek(buffers, name);
    if (!*out) return nd_fail(ND_NOT_FOUND, "this client has no buffer named \"%s\"", name);
    nd_buffer_touch(*out);
    return nd_ok();
}

/* Gives the name a buffer without a block, unless it has a buffer. */
static nd_status reserve(nd_buffers *buffers, const char *name)
{
    if (nd_buffers_peek(buffers, name)) return nd_ok();
    const size_t name_size = strlen(name) + 1;
    nd_buffer *buffer = calloc(1, sizeof *buffer + name_size);
    if (!buffer) return nd_no_host_memory();
    buffer->name = memcpy(buffer + 1, name, name_size);
    buffer->record.account = buffers->records;
    const nd_status st = nd_charge_add(&buffer->record, nd_record_bytes(name));
    if (st.code) {
        free(buffer);
        return st;
    }
    nd_index_add(&buffers->names, &buffer->node, buffer->name);
    buffers->count++;
    return st;
}

static void expect_expiry(nd_buffers *buffers, const nd_buffer *buffer)
{
    if (buffer->ttl > 0)
        buffers->next_expiry = fmin(buffers->next_expiry, buffer->used_at + buffer->ttl);
}

nd_status nd_buffers_store(nd_buffers *buffers, const nd_named_tensor *entries, size_t count,
                           double ttl)
{
    nd_status st = nd_ok();
    for (size_t i = 0; i < count && !st.code; i++)
        st = reserve(buffers, entries[i].name);

    for (size_t i = 0; i < count; i++) {
        nd_buffer *buffer = nd_buffers_peek(buffers, entries[i].name);
        if (st.code) {
            if (buffer && !buffer->tensor.block) nd_buffers_remove(buffers, buffer);
            continue;
        }
        nd_block_hold(entries[i].tensor.block);
        nd_block_drop(buffer->tensor.block);
        buffer->tensor = entries[i].tensor;
        buffer->ttl = ttl;
        nd_buffers_changed(buffers, buffer);
        expect_expiry(buffers, buffer);
    }
    return st;
}

nd_status nd_buffers_check_room(nd_buffers *buffers, const nd_named_tensor *entries, size_t count,
                                size_t leaving)
{
    size_t total = buffers->count - leaving;
    for (size_t i = 0; i < count; i++)
        total += !nd_buffers_peek(buffers, entries[i].name);
    if (total <= buffers->limit || total <= buffers->count) return nd_ok();
    return nd_fail(ND_TOO_LARGE,
                   "a client may hold %zu buffers (--max-buffers), and this would make %zu",
                   buffers->limit, total);
}

void nd_buffers_changed(nd_buffers *buffers, nd_buffer *buffer)
{
    buffer->version = ++buffers->last_version;
    buffer->proofs = 0;
    nd_buffer_touch(buffer);
}

void nd_buffers_remove(nd_buffers *buffers, nd_buffer *buffer)
{
    nd_index_remove(&buffers->names, &buffer->node);
    buffers->count--;
    buffers->removals++;
    nd_block_drop(buffer->tensor.block);
    nd_charge_refund(&buffer->record);
    free(buffer);
}

void nd_buffers_clear(nd_buffers *buffers)
{
    for (nd_buffer *buffer; (buffer = nd_buffers_next(buffers, "", NULL));)
        nd_buffers_remove(buffers, buffer);
}

nd_buffer *nd_buffers_next(nd_buffers *buffers, const char *prefix, const nd_buffer *previous)
{
    nd_buffer *next =
        previous ? nd_index_next(&previous->node) : nd_index_from(&buffers->names, prefix);
    return next && !strncmp(next->name, prefix, strlen(prefix)) ? next : NULL;
}

void nd_buffers_expire(nd_buffers *buffers, double now)
{
    buffers->next_expiry = INFINITY;
    for (nd_buffer *buffer = nd_buffers_next(buffers, "", NULL), *next; buffer; buffer = next) {
        next = nd_buffers_next(buffers, "", buffer);
        if (buffer->ttl > 0 && buffer->used_at + buffer->ttl <= now)
            nd_buffers_remove(buffers, buffer);
        else
            expect_expiry(buffers, buffer);
    }
}

nd_tag nd_buffer_tag(const nd_buffers *buffers, const nd_buffer *buffer)
{
    nd_tag tag;
    snprintf(tag.text, sizeof tag.text, "\"%s-%" PRIu64 "\"", buffers->epoch.text, buffer->version);
    return tag;
}

nd_status nd_buffer_check_range(const nd_buffer *buffer, uint64_t offset, uint64_t length)
{
    const uint64_t size = buffer->tensor.block->bytes;
    if (offset <= size && length <= size - offset) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%" PRIu64 " bytes at offset %" PRIu64
                   " run past the end of \"%s\", which has %" PRIu64,
                   length, offset, buffer->name, size);
}
