#include "common/dtype.h"

#include <strings.h>

static const struct {
    const char *name, *long_name;
} names[ND_DTYPE_COUNT] = {
    [ND_F64] = {"f64", "float64"},    [ND_F32] = {"f32", "float32"}, [ND_F16] = {"f16", "float16"},
    [ND_BF16] = {"bf16", "bfloat16"}, [ND_I64] = {"i64", "int64"},   [ND_I32] = {"i32", "int32"},
    [ND_I16] = {"i16", "int16"},      [ND_I8] = {"i8", "int8"},      [ND_U8] = {"u8", "uint8"},
    [ND_BOOL] = {"bool", "boolean"},
};

const char *nd_dtype_name(nd_dtype dtype)
{
    return names[dtype].name;
}

nd_status nd_dtype_parse(const char *name, nd_dtype *out)
{
    for (nd_dtype dtype = 0; dtype < ND_DTYPE_COUNT; dtype++) {
        if (strcasecmp(name, names[dtype].name) && strcasecmp(name, names[dtype].long_name))
            continue;
        *out = dtype;
        return nd_ok();
    }
    return nd_fail(
        ND_BAD_ARGUMENT,
        "unknown dtype \"%.40s\"; use f64, f32, f16, bf16, i64, i32, i16, i8, u8 or bool", name);
}
