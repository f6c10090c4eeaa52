/* A long range of the host's own memory that the device can copy to and from at full speed. It is
 * what a checkpoint or a snapshot is copied into, and it outlives a fault of the device.
 *
 * Reserving an image only charges for it. Its memory is taken and pinned a piece at a time, as it
 * is first used, because that takes far longer than the copy itself. One thread at a time may
 * change an image, and any number may read it. */
#pragma once

#include "server/core/block.h"

typedef struct nd_image {
    nd_memory *memory;
    nd_account *host; /* charged beside the room for paged memory */
    uint64_t bytes;
    struct nd_piece *pieces;
    struct nd_image *next; /* for whoever keeps a list */
} nd_image;

/* Sees to it that *image, which may be NULL, has at least so many bytes. Its contents are lost.
 * After a failure it is as it was. */
nd_status nd_image_reserve(nd_image **image, nd_memory *memory, nd_account *host, uint64_t bytes);
/* Takes all its memory now. */
nd_status nd_image_prepare(nd_image *image);
bool nd_image_is_prepared(const nd_image *image);
/* No copy may be under way. Accepts NULL. */
void nd_image_free(nd_image *image);

/* Both queue a copy between the image from at, and the block from offset. */
nd_status nd_image_save(nd_image *image, uint64_t at, nd_stream *stream, const nd_block *block,
                        uint64_t offset, uint64_t bytes);
nd_status nd_image_load(const nd_image *image, uint64_t at, nd_stream *stream, nd_block *block,
                        uint64_t offset, uint64_t bytes);
/* Does not use the device. */
void nd_image_read(const nd_image *image, uint64_t at, void *dst, size_t bytes);
