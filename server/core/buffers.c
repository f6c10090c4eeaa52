#include "server/core/buffers.h"

#include <inttypes.h>
#include <math.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void destroy(void *node)
{
    nd_buffer *buffer = node;
    nd_block_drop(buffer->tensor.block);
    nd_charge_refund(&buffer->record);
    free(buffer);
}

void nd_buffers_open(nd_buffers *buffers, size_t limit, nd_account *records)
{
    *buffers = (nd_buffers){
        .limit = limit, .records = records, .epoch = nd_id_new(), .next_expiry = INFINITY};
}

void nd_buffers_close(nd_buffers *buffers)
{
    tdestroy(buffers->tree, destroy);
}

nd_buffer *nd_buffers_peek(nd_buffers *buffers, const char *name)
{
    nd_buffer **found = tfind(&name, &buffers->tree, compare_names);
    return found ? *found : NULL;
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
    nd_status st = nd_charge_add(&buffer->record, nd_record_bytes(name));
    if (!st.code && !tsearch(buffer, &buffers->tree, compare_names)) st = nd_no_host_memory();
    if (st.code)
        destroy(buffer);
    else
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
    tdelete(buffer, &buffers->tree, compare_names);
    buffers->count--;
    buffers->removals++;
    destroy(buffer);
}

void nd_buffers_clear(nd_buffers *buffers)
{
    tdestroy(buffers->tree, destroy);
    buffers->tree = NULL;
    buffers->removals += buffers->count;
    buffers->count = 0;
}

typedef struct {
    const char *prefix;
    nd_buffer **found;
    size_t count;
} listing;

static void collect(const void *node, VISIT visit, void *context)
{
    listing *list = context;
    nd_buffer *buffer = *(nd_buffer *const *)node;
    const bool in_order = visit == postorder || visit == leaf;
    if (in_order && !strncmp(buffer->name, list->prefix, strlen(list->prefix)))
        list->found[list->count++] = buffer;
}

nd_status nd_buffers_list(nd_buffers *buffers, const char *prefix, nd_buffer ***out, size_t *count)
{
    listing list = {prefix, calloc(buffers->count + 1, sizeof(nd_buffer *)), 0};
    if (!list.found) return nd_no_host_memory();
    twalk_r(buffers->tree, collect, &list);
    *out = list.found;
    *count = list.count;
    return nd_ok();
}

void nd_buffers_expire(nd_buffers *buffers, double now)
{
    nd_buffer **all;
    size_t count;
    if (nd_buffers_list(buffers, "", &all, &count).code) return; /* the next sweep tries again */
    buffers->next_expiry = INFINITY;
    for (size_t i = 0; i < count; i++) {
        if (all[i]->ttl > 0 && all[i]->used_at + all[i]->ttl <= now)
            nd_buffers_remove(buffers, all[i]);
        else
            expect_expiry(buffers, all[i]);
    }
    free(all);
}

nd_tag nd_buffer_tag(const nd_buffers *buffers, const nd_buffer *buffer)
{
    nd_tag tag;
    snprintf(tag.text, sizeof tag.text, "\"%s-%" PRIu64 "\"", buffers->epoch.text, buffer->version);
    return tag;
}
