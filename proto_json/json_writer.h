/* Writes a tensor's values as nested JSON lists, in pieces of any size. */
#pragma once

#include "common/text.h"
#include "proto_json/format.h"
#include "proto_json/number.h"

/* A cell is one value with the brackets, quotes and separator around it. */
#define ND_CELL_CAPACITY (ND_NUMBER_CAPACITY + 2 * ND_MAX_RANK + 4)

/* Start it at {0}. One writer serves any number of tensors, one after another. */
typedef struct {
    nd_tensor_source source;
    const void *handle;
    nd_dtype dtype;
    bool empty;    /* then each cell is [] */
    nd_shape grid; /* of cells */
    int64_t position[ND_MAX_RANK];
    int64_t next, count; /* cells */
    int opening;         /* brackets before the next cell */

    nd_text block; /* elements block_start up to block_end */
    int64_t block_start, block_end;

    char cell[ND_CELL_CAPACITY]; /* one that did not fit the last piece */
    size_t cell_sent, cell_length;
} nd_json_writer;

void nd_json_writer_start(nd_json_writer *writer, nd_tensor_source source, const void *handle,
                          const nd_spec *spec);
/* *length is below capacity only at the end. */
nd_status nd_json_writer_read(nd_json_writer *writer, char *dst, size_t capacity, size_t *length);
void nd_json_writer_free(nd_json_writer *writer);

/* Bounds the length of all that the writer gives for such a tensor. */
nd_length_bounds nd_json_data_bounds(const nd_spec *spec);
