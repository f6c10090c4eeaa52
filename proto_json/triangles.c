#include "proto_json/triangles.h"

#include <math.h>
#include <string.h>

/* Short rows pass through a block of this size, so that a source or a writer is called rarely. */
#define BLOCK_BYTES (16 * ND_KIB)
/* From this length of a row, reading its other triangle costs more than a call to the source. */
#define LONG_ROW_BYTES ND_KIB

const char *const nd_packing_names[] = {"lower", "upper", "symmetric", NULL};

nd_matrix_packing nd_packing_named(const char *name)
{
    for (nd_matrix_packing packing = ND_PACKED_LOWER; name && nd_packing_name(packing); packing++)
        if (!strcmp(name, nd_packing_name(packing))) return packing;
    return ND_UNPACKED;
}

int64_t nd_matrix_order(const nd_shape *shape)
{
    const int last = shape->rank - 1;
    return last > 0 && shape->dims[last] == shape->dims[last - 1] ? shape->dims[last] : -1;
}

nd_status nd_check_packable(const nd_shape *shape)
{
    if (nd_matrix_order(shape) >= 0) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "only square matrices, [..., n, n], have a triangle, and the shape is %s",
                   nd_shape_show(shape).text);
}

static uint64_t triangular_number(uint64_t n)
{
    return n * (n + 1) / 2;
}

nd_triangles nd_triangles_of(const nd_spec *spec, nd_matrix_packing packing)
{
    const uint64_t whole = nd_spec_bytes(spec);
    if (packing == ND_UNPACKED) return (nd_triangles){.bytes = whole};
    const uint64_t n = nd_matrix_order(&spec->shape);
    return (nd_triangles){packing, n, nd_dtype_size(spec->dtype),
                          whole ? whole / n / n * triangular_number(n) : 0};
}

/* A place in a triangle. A run is a row's part of the triangle, and a gap lies between two runs. */
typedef struct {
    uint64_t at;   /* in the tensor's bytes */
    uint64_t left; /* bytes of the run */
    uint64_t row;
} cursor;

static cursor seek(const nd_triangles *triangles, uint64_t offset)
{
    const uint64_t n = triangles->n, size = triangles->element_size, each = triangular_number(n);
    if (triangles->bytes == 0) return (cursor){0};
    const uint64_t matrix = offset / size / each, index = offset / size % each;
    /* An upper triangle is a lower one read backwards. */
    const bool upper = triangles->packing == ND_PACKED_UPPER;
    const uint64_t lower_index = upper ? each - 1 - index : index;
    uint64_t row = (uint64_t)sqrt(2 * (double)lower_index) + 1;
    while (triangular_number(row) > lower_index)
        row--;
    uint64_t column = lower_index - triangular_number(row);
    if (upper) row = n - 1 - row, column = n - 1 - column;
    return (cursor){((matrix * n + row) * n + column) * size + offset % size,
                    ((upper ? n : row + 1) - column) * size - offset % size, row};
}

/* Passes at most the rest of the run. At its end it also passes the gap, whose bytes it returns. */
static inline uint64_t advance(const nd_triangles *triangles, cursor *place, uint64_t bytes)
{
    place->at += bytes;
    place->left -= bytes;
    if (place->left) return 0;
    const uint64_t n = triangles->n, next = place->row + 1 < n ? place->row + 1 : 0;
    const bool upper = triangles->packing == ND_PACKED_UPPER;
    const uint64_t gap = (upper ? next : n - 1 - place->row) * triangles->element_size;
    *place =
        (cursor){place->at + gap, (upper ? n - next : next + 1) * triangles->element_size, next};
    return gap;
}

uint64_t nd_unpacked_offset(const nd_triangles *triangles, uint64_t offset)
{
    return triangles->packing == ND_UNPACKED ? offset : seek(triangles, offset).at;
}

static nd_status pack_long_rows(const nd_triangles *triangles, nd_tensor_source source,
                                const void *handle, uint64_t offset, char *dst, size_t length)
{
    for (cursor place = seek(triangles, offset); length > 0;) {
        const size_t taken = ND_MIN(length, place.left);
        ND_TRY(source.read(source.context, handle, place.at, dst, taken));
        advance(triangles, &place, taken);
        dst += taken;
        length -= taken;
    }
    return nd_ok();
}

static nd_status pack_short_rows(const nd_triangles *triangles, nd_tensor_source source,
                                 const void *handle, uint64_t offset, char *dst, size_t length)
{
    char block[BLOCK_BYTES];
    const uint64_t end = seek(triangles, offset + length).at;
    for (cursor place = seek(triangles, offset); place.at < end;) {
        const uint64_t first = place.at, last = ND_MIN(end, first + sizeof block);
        ND_TRY(source.read(source.context, handle, first, block, last - first));
        while (place.at < last) {
            const size_t taken = ND_MIN(last - place.at, place.left);
            dst = mempcpy(dst, block + (place.at - first), taken);
            advance(triangles, &place, taken);
        }
    }
    return nd_ok();
}

nd_status nd_pack(const nd_triangles *triangles, nd_tensor_source source, const void *handle,
                  uint64_t offset, void *dst, size_t length)
{
    if (triangles->packing == ND_UNPACKED)
        return source.read(source.context, handle, offset, dst, length);
    const bool long_rows = triangles->n * triangles->element_size >= LONG_ROW_BYTES;
    return (long_rows ? pack_long_rows : pack_short_rows)(triangles, source, handle, offset, dst,
                                                          length);
}

nd_status nd_unpack(const nd_triangles *triangles, uint64_t offset, const void *packed,
                    size_t length, nd_byte_writer write, void *context)
{
    if (triangles->packing == ND_UNPACKED) return write(context, packed, length);
    char block[BLOCK_BYTES];
    const char *next = packed;
    const uint64_t end = seek(triangles, offset + length).at;
    cursor place = seek(triangles, offset);
    for (uint64_t first = place.at; first < end; first += sizeof block) {
        const uint64_t last = ND_MIN(end, first + sizeof block);
        memset(block, 0, last - first);
        while (place.at < last) {
            const size_t taken = ND_MIN(last - place.at, place.left);
            memcpy(block + (place.at - first), next, taken);
            next += taken;
            advance(triangles, &place, taken);
        }
        ND_TRY(write(context, block, last - first));
    }
    return nd_ok();
}
