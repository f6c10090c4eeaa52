#include "server/core/image.h"

#include <stdlib.h>
#include <sys/mman.h>

/* The driver holds up the daemon's other threads while it pins, so it gets little at a time. */
#define PIECE_BYTES (16 * ND_MIB)
#define PAGE_BYTES (4 * ND_KIB)

typedef struct nd_piece {
    char *data; /* NULL until it is first used */
    bool pinned;
} piece;

static size_t count_pieces(uint64_t bytes)
{
    return (size_t)nd_ceil_div((int64_t)bytes, PIECE_BYTES);
}

static size_t piece_bytes(const nd_image *image, size_t index)
{
    return ND_MIN(image->bytes - index * PIECE_BYTES, PIECE_BYTES);
}

static nd_status take_piece(nd_image *image, size_t index)
{
    if (image->pieces[index].data) return nd_ok();
    const size_t bytes = piece_bytes(image, index);
    char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return nd_no_host_memory();
    madvise(data, bytes, MADV_HUGEPAGE);
    /* The page faults are most of the cost, and here they hold up nobody else. */
    for (size_t at = 0; at < bytes; at += PAGE_BYTES)
        ((volatile char *)data)[at] = 0;
    nd_device *device = image->memory->device;
    image->pieces[index] = (piece){data, device->pin && device->pin(device, data, bytes)};
    return nd_ok();
}

static void free_piece(nd_image *image, size_t index)
{
    piece *part = &image->pieces[index];
    nd_device *device = image->memory->device;
    if (part->pinned) device->unpin(device, part->data);
    if (part->data) munmap(part->data, piece_bytes(image, index));
    *part = (piece){0};
}

static nd_status grow(nd_image *image, uint64_t bytes)
{
    const size_t had = count_pieces(image->bytes), count = count_pieces(bytes);
    piece *pieces = reallocarray(image->pieces, count, sizeof *pieces);
    if (!pieces) return nd_no_host_memory();
    memset(pieces + had, 0, (count - had) * sizeof *pieces);
    image->pieces = pieces;
    ND_TRY(nd_memory_charge_paged(image->memory, image->host, bytes - image->bytes));
    if (image->bytes % PIECE_BYTES) free_piece(image, had - 1);
    image->bytes = bytes;
    return nd_ok();
}

nd_status nd_image_reserve(nd_image **image, nd_memory *memory, nd_account *host, uint64_t bytes)
{
    bytes = (uint64_t)nd_round_up((int64_t)ND_MAX(bytes, 1), PAGE_BYTES);
    if (*image) return bytes > (*image)->bytes ? grow(*image, bytes) : nd_ok();
    if (bytes > memory->paged.limit) return nd_account_charge(&memory->paged, bytes);
    nd_image *fresh = malloc(sizeof *fresh);
    if (!fresh) return nd_no_host_memory();
    *fresh = (nd_image){memory, host};
    const nd_status st = grow(fresh, bytes);
    if (st.code)
        nd_image_free(fresh);
    else
        *image = fresh;
    return st;
}

nd_status nd_image_prepare(nd_image *image)
{
    for (size_t i = 0; i < count_pieces(image->bytes); i++)
        ND_TRY(take_piece(image, i));
    return nd_ok();
}

bool nd_image_is_prepared(const nd_image *image)
{
    return image->pieces[count_pieces(image->bytes) - 1].data;
}

void nd_image_free(nd_image *image)
{
    if (!image) return;
    for (size_t i = 0; i < count_pieces(image->bytes); i++)
        free_piece(image, i);
    nd_memory_refund_paged(image->memory, image->host, image->bytes);
    free(image->pieces);
    free(image);
}

/* Gives how much of the range lies in its first piece. The driver cannot copy across two. */
static size_t first_span(uint64_t at, uint64_t bytes)
{
    return ND_MIN(bytes, PIECE_BYTES - at % PIECE_BYTES);
}

static char *address_of(const nd_image *image, uint64_t at)
{
    return image->pieces[at / PIECE_BYTES].data + at % PIECE_BYTES;
}

static nd_status copy(nd_stream *stream, const nd_block *block, void *dst, const void *src,
                      size_t bytes)
{
    if (!block->on_host) return nd_stream_copy(stream, dst, src, bytes);
    memcpy(dst, src, bytes);
    return nd_ok();
}

nd_status nd_image_save(nd_image *image, uint64_t at, nd_stream *stream, const nd_block *block,
                        uint64_t offset, uint64_t bytes)
{
    for (size_t done = 0, span; done < bytes; done += span) {
        span = first_span(at + done, bytes - done);
        ND_TRY(take_piece(image, (at + done) / PIECE_BYTES));
        ND_TRY(copy(stream, block, address_of(image, at + done),
                    (char *)block->data + offset + done, span));
    }
    return nd_ok();
}

nd_status nd_image_load(const nd_image *image, uint64_t at, nd_stream *stream, nd_block *block,
                        uint64_t offset, uint64_t bytes)
{
    for (size_t done = 0, span; done < bytes; done += span) {
        span = first_span(at + done, bytes - done);
        ND_TRY(copy(stream, block, (char *)block->data + offset + done,
                    address_of(image, at + done), span));
    }
    return nd_ok();
}

void nd_image_read(const nd_image *image, uint64_t at, void *dst, size_t bytes)
{
    for (size_t done = 0, span; done < bytes; done += span) {
        span = first_span(at + done, bytes - done);
        memcpy((char *)dst + done, address_of(image, at + done), span);
    }
}
