/* Four-bit codes and MicroAdam written plainly, a stage at a time over whole vectors. */
#pragma once

#include "tests/unit/sparse/rig.h"

/* One byte a code. */
typedef struct {
    int64_t count, block, blocks;
    uint8_t *codes;
    float *lo, *hi;
} plain_codes;

plain_codes plain_codes_open(int64_t count, int64_t block);
void plain_codes_close(plain_codes *c);
void plain_encode(plain_codes *c, const float *x);
float plain_decode(const plain_codes *c, int64_t i, float alpha, nd_dtype dtype);

/* The same codes as the kernels hold them. */
typedef struct {
    array codes, lo, hi;
} packed_codes;

packed_codes packed_codes_open(const plain_codes *like);
void packed_codes_close(packed_codes *c);
/* Fetches them first. */
void assert_codes_equal(packed_codes *found, const plain_codes *wanted);

typedef struct {
    int window, topk_block;
    double density;
} window_shape;

typedef struct {
    double lr, betas[2], eps, weight_decay, alpha;
} settings;

typedef struct {
    window_shape shape;
    nd_dtype arithmetic;
    int64_t steps, entries;
    plain_codes error;
    int64_t *positions; /* [window, entries], in the whole vector */
    float *values;
} plain_adam;

plain_adam plain_adam_open(window_shape shape, nd_dtype arithmetic, int64_t count,
                           int64_t quant_block);
void plain_adam_close(plain_adam *adam);
/* Gives each element's update, with the moments summed in f64, and the size of its terms. */
void plain_adam_step(plain_adam *adam, const settings *s, const float *grads, float *updates,
                     double *sizes);
