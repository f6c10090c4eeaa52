/* The ways in which a request changes buffers. Each runs in the client's turn, and takes effect
 * whole or not at all. */
#pragma once

#include "server/engine/operand.h"

typedef struct {
    double ttl; /* 0 for none */
    bool mappable;
    bool waited;        /* the work that fills the entries has already ended */
    nd_buffer *leaving; /* NULL, or a buffer that goes as the entries come */
} nd_store_options;

/* bad_argument if they contradict each other. */
nd_status nd_store_check_options(nd_store_options options);

/* Waits for the work that fills the entries, then gives them their names. A mappable buffer
 * keeps its memory, and is copied into. */
nd_status nd_store_commit(nd_scratch *scratch, const nd_named_tensor *entries, size_t count,
                          nd_store_options options);

/* An operand that is not given stands for zeros of its tensor's spec. */
nd_status nd_store_put(nd_client *client, const nd_named_operand *items, size_t count,
                       nd_store_options options);

/* Renames a buffer, which takes no memory unless it is to become mappable. */
nd_status nd_store_move(nd_client *client, const char *to, const char *from,
                        nd_store_options options);

/* Overwrites length bytes from offset with the blocks' bytes, end to end. */
nd_status nd_store_patch(nd_client *client, nd_buffer *buffer, uint64_t offset, uint64_t length,
                         const nd_holdings *pieces);

nd_status nd_store_delete(nd_client *client, nd_buffer *buffer);
