/* A pruner's gradients, and the parts of them that are worked on at one time. */
#pragma once

#include "kernels/sparse/sparse.h"

/* m gradients of size elements, cut into blocks of which the last may be short. The memory may be
 * paged. */
typedef struct {
    int64_t size, m;
    int64_t block;      /* at most size */
    nd_pattern pattern; /* {0} if the gradients are dense */
    float *values;      /* [m, nd_gradient_width] */
    uint16_t *indices;  /* the same, or NULL if they are dense */
} nd_gradients;

ND_MATH int64_t nd_gradient_width(const nd_gradients *window)
{
    return window->pattern.kept ? nd_pattern_entries(&window->pattern) : window->size;
}

ND_MATH int64_t nd_gradient_blocks(const nd_gradients *window)
{
    return nd_ceil_div(window->size, window->block);
}

/* The same rows and columns of some consecutive blocks of one length: [blocks, rows, columns].
 * Columns count from a block's start, and a panel of several blocks has them all. */
typedef struct {
    int64_t first_block, first_row, first_column;
    int64_t blocks, rows, columns;
} nd_panel;

/* The element of a gradient that a column stands for. */
ND_MATH int64_t nd_panel_element(const nd_panel *panel, const nd_gradients *window, int64_t block,
                                 int64_t column)
{
    return (panel->first_block + block) * window->block + panel->first_column + column;
}

ND_MATH int64_t nd_panel_offset(const nd_panel *panel, int64_t block, int64_t row, int64_t column)
{
    return (block * panel->rows + row) * panel->columns + column;
}
