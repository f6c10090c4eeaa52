/* Square matrices of which only one triangle travels. The packed bytes are each row's part of the
 * triangle, diagonal included, in the order in which the rows lie in the tensor. Packing and
 * unpacking keep no state, so any range of those bytes can travel by itself. */
#pragma once

#include "proto_json/format.h"

/* The names on the wire, from that of ND_PACKED_LOWER on. The list ends with NULL. */
extern const char *const nd_packing_names[];

static inline const char *nd_packing_name(nd_matrix_packing packing)
{
    return nd_packing_names[packing - ND_PACKED_LOWER];
}

/* Returns ND_UNPACKED for NULL and for any other name. */
nd_matrix_packing nd_packing_named(const char *name);

/* Returns the order of a tensor's matrices, or -1 unless its shape is [..., n, n]. */
int64_t nd_matrix_order(const nd_shape *shape);
/* Refuses any other shape. */
nd_status nd_check_packable(const nd_shape *shape);

/* Smaller matrices save too few bytes for each row that is handled, and smaller tensors are gone in
 * a round trip anyway. */
static inline bool nd_worth_packing(const nd_spec *spec)
{
    return nd_matrix_order(&spec->shape) >= 8 && nd_spec_bytes(spec) >= 64 * ND_KIB;
}

/* How a tensor's bytes travel. With ND_UNPACKED, only packing and bytes have a meaning. */
typedef struct {
    nd_matrix_packing packing;
    uint64_t n, element_size;
    uint64_t bytes; /* that travel */
} nd_triangles;

/* The shape must be packable, unless packing is ND_UNPACKED. */
nd_triangles nd_triangles_of(const nd_spec *spec, nd_matrix_packing packing);

/* Returns how many bytes of its body a tensor takes. */
static inline uint64_t nd_wire_bytes(const nd_wire_tensor *tensor)
{
    if (tensor->packing) return nd_triangles_of(&tensor->spec, tensor->packing).bytes;
    return (uint64_t)nd_shape_count(&tensor->spec.shape) * nd_wire_element_size(tensor);
}

/* Returns where in the tensor the packed byte at offset lies. For the end of the packed bytes, that
 * is the end of the tensor. */
uint64_t nd_unpacked_offset(const nd_triangles *triangles, uint64_t offset);

/* Fills dst with length packed bytes from offset on. The source is read forward. */
nd_status nd_pack(const nd_triangles *triangles, nd_tensor_source source, const void *handle,
                  uint64_t offset, void *dst, size_t length);

typedef nd_status (*nd_byte_writer)(void *context, const void *bytes, size_t length);

/* Takes length packed bytes from offset on, and writes the tensor from the first one's place up to
 * that of the next packed byte. The other triangle gets zeros, even if the packing is symmetric. */
nd_status nd_unpack(const nd_triangles *triangles, uint64_t offset, const void *packed,
                    size_t length, nd_byte_writer write, void *context);
