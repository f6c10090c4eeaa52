/* The memory that one task works in. Blocks are lent by the scratch, which lets go of them only
 * when the stream is idle; so a task can fail at any point and simply return. */
#pragma once

#include "server/core/client.h"

typedef struct {
    nd_client *client; /* whose turn it is, unless the scratch is on the host */
    nd_heap *heap;     /* of the blocks to come: the client's, at first */
    nd_stream *stream;
    nd_device *device;
    nd_placement placement; /* of the blocks to come */
    nd_holdings lent;
    /* The executor sets these. Of the first `earlier` blocks, one that nobody else holds any more
     * is lent again, which the stream's order makes safe. */
    size_t earlier;
    struct nd_verdict *verdict; /* takes the checks that end; NULL has them wait instead */
} nd_scratch;

nd_scratch nd_scratch_begin(nd_client *client);
/* The same on a stream of the serial CPU, which it borrows. All its blocks are hosted, wherever
 * they are asked to be. */
nd_scratch nd_scratch_begin_on_host(nd_client *client, nd_stream *stream);
/* Waits for the stream and drops every block. Returns st, or if that is a success, the wait's. */
nd_status nd_scratch_end(nd_scratch *scratch, nd_status st);
/* The same without the wait, for a task that has waited since it last queued work. */
void nd_scratch_release(nd_scratch *scratch);

/* Makes a block that the stream can use, but that the caller holds instead of the scratch. */
nd_status nd_scratch_new_block(nd_scratch *scratch, uint64_t bytes, nd_placement placement,
                               nd_block **out);

/* None is cleared. To keep a block past the end, take a hold on it. */
nd_status nd_scratch_block(nd_scratch *scratch, uint64_t bytes, nd_block **out);
nd_status nd_scratch_place(nd_scratch *scratch, uint64_t bytes, nd_placement placement,
                           nd_block **out);
nd_status nd_scratch_tensor(nd_scratch *scratch, const nd_spec *spec, nd_tensor *out);
/* Cleared bytes for kernels to set and the host to fetch. Where a cell is idle they lie in it, so
 * that neither clearing nor fetching them puts any work on the stream. */
nd_status nd_scratch_alarms(nd_scratch *scratch, size_t bytes, nd_block **out);

/* For loops: waits for the stream, then drops the blocks lent since the mark was taken. */
size_t nd_scratch_mark(const nd_scratch *scratch);
nd_status nd_scratch_rewind(nd_scratch *scratch, size_t mark);
