/* Between the public numd_tensor and the nd_spec of the shared layers. */
#pragma once

#include <string.h>

#include "clients/c/include/numd.h"
#include "common/shape.h"

_Static_assert(NUMD_MAX_RANK == ND_MAX_RANK, "both kinds of shape hold as many dimensions");
_Static_assert((int)NUMD_F64 == ND_F64 && (int)NUMD_F32 == ND_F32 && (int)NUMD_F16 == ND_F16 &&
                   (int)NUMD_BF16 == ND_BF16 && (int)NUMD_I64 == ND_I64 &&
                   (int)NUMD_I32 == ND_I32 && (int)NUMD_I16 == ND_I16 && (int)NUMD_I8 == ND_I8 &&
                   (int)NUMD_U8 == ND_U8 && (int)NUMD_BOOL == ND_BOOL,
               "the public dtypes are fixed, and a cast converts them");

static inline nd_spec nd_spec_of(const numd_tensor *tensor)
{
    nd_spec spec = {.dtype = (nd_dtype)tensor->dtype, .shape.rank = tensor->rank};
    memcpy(spec.shape.dims, tensor->shape, sizeof tensor->shape);
    return spec;
}

/* Its data is NULL. */
static inline numd_tensor nd_tensor_of(const nd_spec *spec)
{
    numd_tensor tensor = {.dtype = (numd_dtype)spec->dtype, .rank = spec->shape.rank};
    memcpy(tensor.shape, spec->shape.dims, spec->shape.rank * sizeof tensor.shape[0]);
    return tensor;
}
