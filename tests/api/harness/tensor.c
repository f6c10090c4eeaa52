#include "tests/api/harness/tensor.h"

#include <stdlib.h>
#include <string.h>

#include "tests/api/harness/scratch.h"
#include "tests/support/random.h"

const api_dtype_facts dtypes[DTYPE_COUNT] = {
    [F64] = {"f64", "float64", "f8", "F64", 8}, [F32] = {"f32", "float32", "f4", "F32", 4},
    [F16] = {"f16", "float16", "f2", "F16", 2}, [BF16] = {"bf16", "bfloat16", NULL, "BF16", 2},
    [I64] = {"i64", "int64", "i8", "I64", 8},   [I32] = {"i32", "int32", "i4", "I32", 4},
    [I16] = {"i16", "int16", "i2", "I16", 2},   [I8] = {"i8", "int8", "i1", "I8", 1},
    [U8] = {"u8", "uint8", "u1", "U8", 1},      [BOOL] = {"bool", "bool", "b1", "BOOL", 1},
};

enum { F16_FRACTION_BITS = 10, BF16_FRACTION_BITS = 7, SIGN_BIT = 0x8000 };

api_dtype dtype_named(const char *name)
{
    for (api_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (!strcmp(name, dtypes[dtype].name) || !strcmp(name, dtypes[dtype].safetensors))
            return dtype;
    give_up("\"%s\" is no dtype", name);
}

static int exponent_bias(int fraction_bits)
{
    return (1 << (14 - fraction_bits)) - 1;
}

static double from_16_bits(uint16_t bits, int fraction_bits)
{
    const int bias = exponent_bias(fraction_bits), one = 1 << fraction_bits;
    const int exponent = (bits & ~SIGN_BIT) >> fraction_bits, fraction = bits & (one - 1);
    double magnitude = fraction ? NAN : INFINITY;
    if (exponent <= 2 * bias)
        magnitude =
            ldexp(exponent ? one + fraction : fraction, ND_MAX(exponent, 1) - bias - fraction_bits);
    return bits & SIGN_BIT ? -magnitude : magnitude;
}

/* Rounds to the nearest, ties to even. */
static uint16_t to_16_bits(double value, int fraction_bits)
{
    const int bias = exponent_bias(fraction_bits), infinity = (2 * bias + 1) << fraction_bits;
    const int sign = signbit(value) ? SIGN_BIT : 0;
    if (isnan(value)) return infinity | 1 << (fraction_bits - 1);
    if (isinf(value)) return sign | infinity;
    const int exponent = ND_MAX(ilogb(value), 1 - bias);
    const int steps = (int)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    return sign | ND_MIN(((exponent + bias - 1) << fraction_bits) + steps, infinity);
}

double element(api_tensor tensor, size_t index)
{
    switch (tensor.dtype) {
    case F64: return ((double *)tensor.data)[index];
    case F32: return ((float *)tensor.data)[index];
    case F16: return from_16_bits(((uint16_t *)tensor.data)[index], F16_FRACTION_BITS);
    case BF16: return from_16_bits(((uint16_t *)tensor.data)[index], BF16_FRACTION_BITS);
    case I64: return (double)((int64_t *)tensor.data)[index];
    case I32: return ((int32_t *)tensor.data)[index];
    case I16: return ((int16_t *)tensor.data)[index];
    case I8: return ((int8_t *)tensor.data)[index];
    default: return ((uint8_t *)tensor.data)[index];
    }
}

void set_element(api_tensor tensor, size_t index, double value)
{
    switch (tensor.dtype) {
    case F64: ((double *)tensor.data)[index] = value; break;
    case F32: ((float *)tensor.data)[index] = (float)value; break;
    case F16: ((uint16_t *)tensor.data)[index] = to_16_bits(value, F16_FRACTION_BITS); break;
    case BF16: ((uint16_t *)tensor.data)[index] = to_16_bits(value, BF16_FRACTION_BITS); break;
    case I64: ((int64_t *)tensor.data)[index] = (int64_t)value; break;
    case I32: ((int32_t *)tensor.data)[index] = (int32_t)value; break;
    case I16: ((int16_t *)tensor.data)[index] = (int16_t)value; break;
    case I8: ((int8_t *)tensor.data)[index] = (int8_t)value; break;
    default: ((uint8_t *)tensor.data)[index] = (uint8_t)value;
    }
}

static api_tensor described(api_dtype dtype, const char *shape)
{
    api_tensor tensor = {.dtype = dtype, .shape = "", .count = 1};
    for (char *at = (char *)shape; (at = strpbrk(at, "0123456789"));) {
        if (tensor.rank == MAX_RANK) give_up("the shape %s is too long", shape);
        const size_t extent = strtoull(at, &at, 10);
        tensor.shape = text("%s%s%zu", tensor.shape, tensor.rank ? "," : "", extent);
        tensor.extents[tensor.rank++] = extent;
        tensor.count *= extent;
    }
    tensor.bytes = tensor.count * dtypes[dtype].size;
    return tensor;
}

api_tensor zeros(api_dtype dtype, const char *shape)
{
    api_tensor tensor = described(dtype, shape);
    tensor.data = scratch(tensor.bytes);
    return tensor;
}

api_tensor reshaped(api_tensor tensor, const char *shape)
{
    api_tensor view = described(tensor.dtype, shape);
    if (view.count != tensor.count) give_up("[%s] cannot become [%s]", tensor.shape, shape);
    view.data = tensor.data;
    return view;
}

api_tensor tensor_from(api_dtype dtype, const char *shape, const double *values, size_t count)
{
    const api_tensor list = {
        .dtype = F64, .shape = "a list", .count = count, .data = (void *)values};
    return converted(reshaped(list, shape), dtype);
}

api_tensor converted(api_tensor tensor, api_dtype dtype)
{
    const api_tensor result = zeros(dtype, tensor.shape);
    for (size_t i = 0; i < result.count; i++)
        set_element(result, i, element(tensor, i));
    return result;
}

api_tensor random_tensor(api_dtype dtype, const char *shape, uint64_t seed)
{
    const api_tensor tensor = zeros(dtype, shape);
    test_random random = {seed};
    for (size_t i = 0; i < tensor.count; i++)
        set_element(tensor, i,
                    dtype <= BF16 ? random_normal(&random)
                                  : (double)random_below(&random, dtype == BOOL ? 2 : 128));
    return tensor;
}

api_tensor noise(size_t bytes, uint64_t seed)
{
    const api_tensor tensor = zeros(U8, text("%zu", bytes));
    test_random random = {seed};
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        const uint64_t bits = random_bits(&random);
        memcpy((char *)tensor.data + at, &bits, ND_MIN(sizeof bits, bytes - at));
    }
    return tensor;
}

static void assert_alike(api_tensor got, api_tensor wanted)
{
    if (got.dtype != wanted.dtype || strcmp(got.shape, wanted.shape))
        give_up("got %s[%s], not %s[%s]", dtypes[got.dtype].name, got.shape,
                dtypes[wanted.dtype].name, wanted.shape);
}

static _Noreturn void report_difference(api_tensor got, api_tensor wanted, size_t index)
{
    give_up("element %zu of %s[%s] is %.17g, not %.17g", index, dtypes[got.dtype].name, got.shape,
            element(got, index), element(wanted, index));
}

void assert_same(api_tensor got, api_tensor wanted)
{
    assert_alike(got, wanted);
    if (!memcmp(got.data, wanted.data, got.bytes)) return;
    size_t at = 0;
    while (((char *)got.data)[at] == ((char *)wanted.data)[at])
        at++;
    report_difference(got, wanted, at / dtypes[got.dtype].size);
}

void assert_close(api_tensor got, api_tensor wanted, double tolerance)
{
    assert_alike(got, wanted);
    double largest = 0;
    for (size_t i = 0; i < wanted.count; i++)
        if (isfinite(element(wanted, i))) largest = fmax(largest, fabs(element(wanted, i)));
    for (size_t i = 0; i < wanted.count; i++) {
        const double have = element(got, i), want = element(wanted, i);
        const bool close = have == want || fabs(have - want) <= tolerance * largest;
        if (isnan(want) ? !isnan(have) : !close) report_difference(got, wanted, i);
    }
}
