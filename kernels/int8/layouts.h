/* Where a matrix keeps its elements. In every layout, an element's position is the sum of an offset
 * for its row and an offset for its column. */
#pragma once

#include "common/base.h"

typedef enum { ND_ROW, ND_COL, ND_COL32, ND_COL_TURING, ND_COL_AMPERE } nd_int8_layout;

typedef struct {
    nd_int8_layout layout;
    int64_t rows, columns; /* with the padding */
} nd_int8_storage;

ND_MATH nd_int8_storage nd_int8_storage_for(nd_int8_layout layout, int64_t rows, int64_t columns)
{
    const int band = layout == ND_COL_AMPERE ? 32 : layout == ND_COL_TURING ? 8 : 1;
    const int panel = layout == ND_ROW || layout == ND_COL ? 1 : 32;
    const nd_int8_storage storage = {layout, nd_round_up(rows, band), nd_round_up(columns, panel)};
    return storage;
}

ND_MATH int64_t nd_int8_row_offset(nd_int8_storage storage, int64_t r)
{
    switch (storage.layout) {
    case ND_ROW: return r * storage.columns;
    case ND_COL: return r;
    case ND_COL32: return 32 * r;
    case ND_COL_TURING: return 256 * (r / 8) + 128 * (r % 2) + 4 * (r % 8 / 2);
    default: return 1024 * (r / 32) + 32 * (8 * (r % 8 / 2) + 2 * (r % 32 / 8) + r % 2);
    }
}

ND_MATH int64_t nd_int8_column_offset(nd_int8_storage storage, int64_t c)
{
    if (storage.layout == ND_ROW) return c;
    if (storage.layout == ND_COL) return c * storage.rows;
    const int64_t j = c % 32, panel = (c - j) * storage.rows;
    return panel + (storage.layout == ND_COL_TURING ? 16 * (j / 4) + j % 4 : j);
}
