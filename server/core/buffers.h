/* One client's named tensors, in order of name. Only its turn may use them; the atomic fields may
 * be read at any time. */
#pragma once

#include "server/core/block.h"
#include "server/core/index.h"
#include "server/core/names.h"

typedef struct {
    nd_index_node node;
    const char *name;
    nd_tensor tensor;
    uint64_t version; /* new whenever the contents change */
    uint32_t proofs;  /* a bit for each check that this version has passed; ops define them */
    double ttl;       /* seconds unused after which it goes; 0 for never */
    double used_at;
    const char *bound_to; /* the name of its optimizer, which owns the text; or NULL */
    nd_charge record;
} nd_buffer;

typedef struct {
    nd_index names;
    atomic_size_t count;
    size_t limit;
    nd_account *records;
    nd_id epoch; /* tells these versions from those of an earlier client or daemon */
    uint64_t last_version;
    uint64_t removals;          /* while this stays the same, pointers to buffers stay good */
    _Atomic double next_expiry; /* nothing expires sooner */
} nd_buffers;

void nd_buffers_open(nd_buffers *buffers, size_t limit, nd_account *records);

/* Returns NULL if there is no such buffer. This does not count as a use. */
nd_buffer *nd_buffers_peek(nd_buffers *buffers, const char *name);
/* Counts a use of the buffer, which restarts its ttl. */
void nd_buffer_touch(nd_buffer *buffer);
/* Finds a buffer and counts a use, or fails with not_found. *out is valid until it is removed. */
nd_status nd_buffers_use(nd_buffers *buffers, const char *name, nd_buffer **out);

typedef struct {
    const char *name;
    nd_tensor tensor; /* resident or mappable, and no other buffer's */
} nd_named_tensor;

/* Fails with too_large if storing the entries, while `leaving` other buffers are removed, would
 * raise the count past the limit. */
nd_status nd_buffers_check_room(nd_buffers *buffers, const nd_named_tensor *entries, size_t count,
                                size_t leaving);
/* Creates or replaces all the entries, or none. Names must be valid and distinct. It takes its own
 * holds on the blocks. No buffer that is mappable or bound may get a ttl. */
nd_status nd_buffers_store(nd_buffers *buffers, const nd_named_tensor *entries, size_t count,
                           double ttl);
/* Gives the buffer a new version, after a write in place. */
void nd_buffers_changed(nd_buffers *buffers, nd_buffer *buffer);
void nd_buffers_remove(nd_buffers *buffers, nd_buffer *buffer);
/* Removes all buffers. The optimizers that they are bound to must have gone. */
void nd_buffers_clear(nd_buffers *buffers);

/* Walks the buffers whose names start with prefix: gives the one after previous, or with NULL the
 * first. Returns NULL at the end. */
nd_buffer *nd_buffers_next(nd_buffers *buffers, const char *prefix, const nd_buffer *previous);

/* Removes those that had gone unused for their ttl by then. */
void nd_buffers_expire(nd_buffers *buffers, double now);

/* An HTTP entity tag, with its quotes. */
typedef struct {
    char text[48];
} nd_tag;
nd_tag nd_buffer_tag(const nd_buffers *buffers, const nd_buffer *buffer);

/* bad_argument unless the buffer has length bytes from offset on. */
nd_status nd_buffer_check_range(const nd_buffer *buffer, uint64_t offset, uint64_t length);
