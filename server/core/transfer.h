/* Streams bytes into and out of blocks from a connection's thread, outside any client's turn.
 * A transfer takes a bounce buffer only when it meets a block on the device. Start a writer or a
 * reader at {0}. */
#pragma once

#include "server/core/block.h"

/* Fills blocks that nobody else is using, one after another, each from its start. */
typedef struct {
    nd_memory *memory;
    nd_bounce *bounce;
    nd_block *block;  /* the one being filled */
    uint64_t written; /* of its bytes, pending included */
    size_t pending;   /* bytes in the bounce buffer's current half */
    int half;
} nd_writer;

/* Appends to block, which must stay alive until the writer is finished or closed. */
nd_status nd_writer_append(nd_writer *writer, nd_block *block, const void *bytes, size_t length);
/* Makes the next append to block begin at offset. */
nd_status nd_writer_seek(nd_writer *writer, nd_block *block, uint64_t offset);
/* Returns once all the bytes are in their blocks, and closes the writer. */
nd_status nd_writer_finish(nd_writer *writer);
/* Abandons what is pending and leaves the writer as new. */
void nd_writer_close(nd_writer *writer);

/* Moves a hosted block that one thread is using to where the device can reach it: RESIDENT or
 * PINNED. Its holders keep it. After a failure it is good only for dropping. */
nd_status nd_upload_hosted(nd_block *block, nd_placement placement);

/* Reads ahead, so going forward through a block is cheapest. */
typedef struct {
    nd_memory *memory;
    nd_bounce *bounce;
    const nd_block *block; /* the bounce buffer holds its bytes from start to end */
    uint64_t start, end;
} nd_reader;

/* Takes the bounce buffer that block needs, if any, so that a refusal comes before the reply has
 * begun. */
nd_status nd_reader_prepare(nd_reader *reader, const nd_block *block);
/* Has the form that an encoder's nd_tensor_source takes: context is the reader, and handle is a
 * block, which the caller holds from the first read until the reader is closed. */
nd_status nd_reader_read(void *context, const void *handle, uint64_t offset, void *dst,
                         size_t length);
void nd_reader_close(nd_reader *reader);
