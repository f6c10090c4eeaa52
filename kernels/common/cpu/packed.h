/* A product y = x w^T of many rows, by a microkernel. x is packed into panels once. The weight is
 * read a stretch at a time, so its owner can decode or transpose it on the way. The order of each
 * sum depends on the microkernel alone. */
#pragma once

#include "kernels/common/cpu/microkernel.h"
#include "kernels/device/device.h"

enum { ND_PACKED_SIDE = 64 };

/* Part of a matrix: of y, or of an operand, whose columns are the depth. */
typedef struct {
    int64_t row, column;
    int rows, columns;
} nd_rectangle;

/* Copies each row of the part to the start of a stretch, as the microkernel's dtype. */
typedef void nd_stretch_reader(const void *job, nd_rectangle part, nd_stretch *to);

typedef struct {
    const nd_microkernel *kernel;
    int64_t rows, lines, depth; /* all above 0; y has a column for each line of the weight */
    nd_stretch_reader *read_x, *read_weight;
    /* Takes a part of y as a square of sums, which it may overwrite. The square's side is
     * ND_PACKED_SIDE. */
    void (*finish)(const void *job, nd_rectangle part, void *sums);
    const void *job;
} nd_packed_product;

/* Returns the microkernel for such a product, or NULL if there is none or packing would not pay.
 * The sizes and the processor decide. */
const nd_microkernel *nd_packed_kernel(nd_dtype dtype, int64_t rows, int64_t lines, int64_t depth);

size_t nd_packed_workspace(const nd_microkernel *kernel, int64_t rows, int64_t depth);

/* The workspace is aligned to 64 bytes. */
nd_status nd_packed_multiply(const nd_stream *stream, const nd_packed_product *product,
                             void *workspace);
