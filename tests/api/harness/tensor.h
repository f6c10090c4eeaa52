/* Row-major tensors in scratch memory, and comparisons that fail on an unwanted NaN. */
#pragma once

#include "common/base.h"

typedef enum { F64, F32, F16, BF16, I64, I32, I16, I8, U8, BOOL, DTYPE_COUNT } api_dtype;

typedef struct {
    const char *name, *long_name;
    const char *numpy; /* without the byte order; NULL if NumPy lacks the type */
    const char *safetensors;
    size_t size;
} api_dtype_facts;

extern const api_dtype_facts dtypes[DTYPE_COUNT];

/* By its name in the API or in safetensors. */
api_dtype dtype_named(const char *name);

enum { MAX_RANK = 12 };

typedef struct {
    api_dtype dtype;
    const char *shape; /* "2,3", or "" for 0-d */
    int rank;
    size_t extents[MAX_RANK], count, bytes;
    void *data;
} api_tensor;

#define TENSOR(dtype, shape, ...)                                                                  \
    tensor_from(dtype, shape, (const double[]){__VA_ARGS__},                                       \
                ND_COUNT(((const double[]){__VA_ARGS__})))

api_tensor tensor_from(api_dtype dtype, const char *shape, const double *values, size_t count);
/* Reads the extents out of shape whatever parts them, so "(2, 3)" and "[2,3]" will do. */
api_tensor zeros(api_dtype dtype, const char *shape);
/* Finite values that differ from seed to seed: normal ones, or integers that fit every dtype. */
api_tensor random_tensor(api_dtype dtype, const char *shape, uint64_t seed);
/* Random bytes, as u8. */
api_tensor noise(size_t bytes, uint64_t seed);
api_tensor converted(api_tensor tensor, api_dtype dtype);
/* Shares tensor's data. */
api_tensor reshaped(api_tensor tensor, const char *shape);

double element(api_tensor tensor, size_t index);
void set_element(api_tensor tensor, size_t index, double value);

/* The same dtype, shape and bits. */
void assert_same(api_tensor got, api_tensor wanted);
/* The same dtype and shape, NaN in the same places, and elsewhere no error above tolerance times
 * the largest wanted magnitude. */
void assert_close(api_tensor got, api_tensor wanted, double tolerance);
