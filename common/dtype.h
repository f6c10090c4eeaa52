#pragma once

#include "common/status.h"

ND_BEGIN_C

typedef enum {
    ND_F64,
    ND_F32,
    ND_F16,
    ND_BF16,
    ND_I64,
    ND_I32,
    ND_I16,
    ND_I8,
    ND_U8,
    ND_BOOL,
    ND_DTYPE_COUNT
} nd_dtype;

ND_MATH size_t nd_dtype_size(nd_dtype dtype)
{
    switch (dtype) {
    case ND_F64:
    case ND_I64: return 8;
    case ND_F32:
    case ND_I32: return 4;
    case ND_F16:
    case ND_BF16:
    case ND_I16: return 2;
    default: return 1;
    }
}

ND_MATH bool nd_dtype_is_float(nd_dtype dtype)
{
    return dtype <= ND_BF16;
}

/* "f32" and the like. */
const char *nd_dtype_name(nd_dtype dtype);
/* Takes those names and NumPy's ("float32"), in any case. */
nd_status nd_dtype_parse(const char *name, nd_dtype *out);

ND_END_C
