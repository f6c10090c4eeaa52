#include "proto_json/json_writer.h"

#include <string.h>

#define BLOCK_BYTES 65536

/* The longest that a value is written, as in -1.2345678901234567e-308 or -1234567800000000. */
static const uint8_t longest_value[ND_DTYPE_COUNT] = {
    [ND_F64] = 24, [ND_F32] = 17, [ND_F16] = 17, [ND_BF16] = 17, [ND_I64] = 20,
    [ND_I32] = 11, [ND_I16] = 6,  [ND_I8] = 4,   [ND_U8] = 3,    [ND_BOOL] = 5,
};

/* Nesting stops at a dimension of 0. */
static nd_shape cell_grid(const nd_shape *shape)
{
    int rank = 0;
    while (rank < shape->rank && shape->dims[rank])
        rank++;
    return nd_shape_prefix(shape, rank);
}

/* A checked shape has at most 2^56 cells, so nothing here overflows. */
nd_length_bounds nd_json_data_bounds(const nd_spec *spec)
{
    const nd_shape grid = cell_grid(&spec->shape);
    uint64_t lists = 0, cells = 1;
    for (int axis = 0; axis < grid.rank; axis++) {
        lists += cells;
        cells *= (uint64_t)grid.dims[axis];
    }
    const uint64_t punctuation = 2 * lists + 2 * (cells - 1);
    if (grid.rank < spec->shape.rank)
        return (nd_length_bounds){punctuation + 2 * cells, punctuation + 2 * cells};
    const uint64_t shortest = spec->dtype == ND_BOOL ? strlen("true") : 1;
    return (nd_length_bounds){punctuation + shortest * cells,
                              punctuation + longest_value[spec->dtype] * cells};
}

void nd_json_writer_start(nd_json_writer *writer, nd_tensor_source source, const void *handle,
                          const nd_spec *spec)
{
    const nd_shape grid = cell_grid(&spec->shape);
    *writer = (nd_json_writer){
        .source = source,
        .handle = handle,
        .dtype = spec->dtype,
        .empty = grid.rank < spec->shape.rank,
        .grid = grid,
        .count = nd_shape_count(&grid),
        .opening = grid.rank,
        .block = writer->block,
    };
}

void nd_json_writer_free(nd_json_writer *writer)
{
    nd_text_free(&writer->block);
}

static nd_status fetch_block(nd_json_writer *writer)
{
    const int64_t size = (int64_t)nd_dtype_size(writer->dtype);
    const int64_t count = ND_MIN(writer->count - writer->next, BLOCK_BYTES / size);
    if (!nd_text_reserve(&writer->block, (size_t)(count * size))) return nd_no_host_memory();
    ND_TRY(writer->source.read(writer->source.context, writer->handle,
                               (uint64_t)(writer->next * size), writer->block.data,
                               (size_t)(count * size)));
    writer->block_start = writer->next;
    writer->block_end = writer->next + count;
    return nd_ok();
}

static char *write_value(const nd_json_writer *writer, char *out)
{
    if (writer->empty) return stpcpy(out, "[]");
    const size_t length =
        nd_number_print(writer->dtype, writer->block.data, writer->next - writer->block_start, out);
    const char first = out[*out == '-'];
    if (first != 'N' && first != 'I') return out + length;

    memmove(out + 1, out, length);
    out[0] = out[length + 1] = '"';
    return out + length + 2;
}

/* out has room for ND_CELL_CAPACITY bytes. */
static size_t write_cell(nd_json_writer *writer, char *out)
{
    char *at = out;
    for (; writer->opening; writer->opening--)
        *at++ = '[';
    at = write_value(writer, at);
    for (int axis = writer->grid.rank - 1; axis >= 0; axis--) {
        if (++writer->position[axis] < writer->grid.dims[axis]) break;
        writer->position[axis] = 0;
        writer->opening++;
        *at++ = ']';
    }
    if (++writer->next < writer->count) at = stpcpy(at, ", ");
    return (size_t)(at - out);
}

nd_status nd_json_writer_read(nd_json_writer *writer, char *dst, size_t capacity, size_t *length)
{
    size_t filled = 0;
    while (filled < capacity) {
        if (writer->cell_sent < writer->cell_length) {
            dst[filled++] = writer->cell[writer->cell_sent++];
            continue;
        }
        if (writer->next == writer->count) break;
        if (!writer->empty && writer->next == writer->block_end) ND_TRY(fetch_block(writer));
        if (capacity - filled >= ND_CELL_CAPACITY) {
            filled += write_cell(writer, dst + filled);
        } else {
            writer->cell_length = write_cell(writer, writer->cell);
            writer->cell_sent = 0;
        }
    }
    *length = filled;
    return nd_ok();
}
