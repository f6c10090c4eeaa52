/* The wire formats, and how one is chosen. */
#pragma once

#include "common/shape.h"

typedef enum {
    ND_FORMAT_NONE,
    ND_FORMAT_JSON,
    ND_FORMAT_NPY,
    ND_FORMAT_SAFETENSORS,
    ND_FORMAT_RAW,
    ND_FORMAT_INFERENCE, /* inference.h; a route declares it, and no media type does */
} nd_format;

/* Which triangle of each matrix travels; see triangles.h. */
typedef enum {
    ND_UNPACKED,         /* both */
    ND_PACKED_LOWER,     /* and the other is zero */
    ND_PACKED_UPPER,     /* and the other is zero */
    ND_PACKED_SYMMETRIC, /* the lower one, and the other is its mirror image */
} nd_matrix_packing;

/* A tensor as a body describes it. Its shape has passed nd_shape_check. */
typedef struct {
    const char *name; /* NULL in the formats that hold one tensor */
    nd_spec spec;
    bool column_major; /* the bytes are those of the tensor with all its axes reversed */
    /* If this is not 0, the body holds unsigned elements of this size, which a decoder widens to
     * spec.dtype. See widen.h. */
    size_t unsigned_size;
    nd_matrix_packing packing; /* never beside an unsigned_size */
} nd_wire_tensor;

static inline size_t nd_wire_element_size(const nd_wire_tensor *tensor)
{
    return tensor->unsigned_size ? tensor->unsigned_size : nd_dtype_size(tensor->spec.dtype);
}

/* In a staging area, a body's tensors lie in the order in which they would have travelled, and each
 * starts at a multiple of this. */
#define ND_AREA_ALIGNMENT 256

static inline uint64_t nd_area_align(uint64_t offset)
{
    return (offset + ND_AREA_ALIGNMENT - 1) / ND_AREA_ALIGNMENT * ND_AREA_ALIGNMENT;
}

/* Past one of these, reading fails with too_large. */
typedef struct {
    uint64_t structure; /* bytes of JSON other than number arrays, and of a binary header */
    int nesting;        /* of JSON arrays and objects */
    /* Optional. Is told of host memory that reading takes beyond a JSON text itself, and may refuse
     * it. The memory is in use until the document or decoder is freed. */
    nd_status (*charge)(void *context, uint64_t bytes);
    void *context;
    bool allows_packing; /* a body may hold packed triangles, but a file may not */
} nd_wire_limits;

#define ND_DEFAULT_WIRE_LIMITS ((nd_wire_limits){.structure = 16 * ND_MIB, .nesting = 32})

/* Where an encoder gets the bytes of the tensors that it writes. */
typedef struct {
    void *context;
    /* Copies length bytes from offset in the tensor that handle stands for. Reads of one tensor
     * go forward, and start over only after nd_encoder_measure. */
    nd_status (*read)(void *context, const void *handle, uint64_t offset, void *dst, size_t length);
} nd_tensor_source;

typedef struct {
    const char *name; /* for safetensors */
    nd_spec spec;
    const void *handle;        /* must stay good as long as the encoder */
    nd_matrix_packing packing; /* for safetensors and raw bytes */
} nd_encoder_tensor;

/* Bounds on a length in bytes; they saturate. They differ only where JSON holds a tensor. */
typedef struct {
    uint64_t least, most;
} nd_length_bounds;

static inline bool nd_format_holds_one(nd_format format)
{
    return format == ND_FORMAT_NPY || format == ND_FORMAT_RAW;
}

const char *nd_format_media_type(nd_format format);
/* NONE for NULL and for any other type. Case and parameters are ignored. */
nd_format nd_format_from_media_type(const char *content_type);

/* The best format in an Accept header, by q and then by order. NONE if it is NULL or leaves the
 * choice open; not_acceptable if it allows none of the four. */
nd_status nd_format_from_accept(const char *accept, nd_format *out);

#define ND_NPY_MAGIC "\x93NUMPY"
#define ND_NPY_MAGIC_BYTES 6

/* Tells JSON (in any encoding), .npy and safetensors from a body's first ND_SNIFF_BYTES, or from
 * all of a shorter one. NONE if it is none of them: raw is never guessed. */
#define ND_SNIFF_BYTES 16
nd_format nd_format_sniff(const void *head, size_t length);
