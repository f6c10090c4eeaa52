/* What the M-FAC pruner needs of a back end besides Cholesky's kernels and nd_gemm: passes over
 * independent items, and a histogram. inverse.h and choose.h put them to use.
 *
 * Pointers are the stream's device's, and sizes are above 0. Work is queued and not waited for. A
 * mask has a byte for each element, which is 0 if that has been pruned; NULL means that none has.
 */
#pragma once

#include "kernels/prune/window.h"

ND_BEGIN_C

/* Weights are ranked by two words: the bits of their saliency, and then their index. A cut is a
 * prefix of those, and takes every weight that ranks no higher than one with this prefix. */
typedef struct {
    bool takes_any;
    uint64_t prefix[2], known[2]; /* known has the prefix's bits set */
} nd_cutoff;

/* Gradients as they arrive. The items are [1, gradients, the width of one]. */
typedef struct {
    nd_dtype dtype;
    const void *given;
    const uint8_t *mask;
    float *values;
    /* For entries only. The indices are the window's own, and lie within their blocks. */
    nd_pattern pattern;
    const uint16_t *indices;
} nd_intake_pass;

/* One panel, with its blocks' matrices of that order. data and matrices are f32 or f64. */
typedef struct {
    nd_gradients window;
    nd_panel panel;
    nd_dtype dtype;
    int64_t order;
    double damp;
    void *data, *matrices;
    float *diagonal, *v, *q; /* of the whole window */
    bool needs_damping;
} nd_panel_pass;

typedef struct {
    nd_dtype to, from;
    double scale;
    void *dst;
    const void *src;
} nd_scale_pass;

/* The items are the weights. */
typedef struct {
    nd_dtype dtype; /* of the weights, old and new */
    const void *weights;
    const uint8_t *mask;
    const float *diagonal;
    nd_cutoff cut;
    float *saliency, *shift;
    uint8_t *new_mask;
    void *new_weights;
} nd_surgery_pass;

/* items.h says what each does to an item, and what makes one bad. */
typedef enum {
    ND_PASS_ADMIT,
    ND_PASS_ADMIT_ENTRIES,
    ND_PASS_LOAD,
    ND_PASS_LOAD_ENTRIES,
    ND_PASS_DAMP,
    ND_PASS_PIVOTS,
    ND_PASS_DIRECT_DIAGONAL,
    ND_PASS_WOODBURY_DIAGONAL,
    ND_PASS_TERMS,
    ND_PASS_SCALE,
    ND_PASS_SALIENCY,
    ND_PASS_DROP,
    ND_PASS_CORRECT,
    ND_PASS_KINDS
} nd_pass_kind;

typedef struct {
    nd_pass_kind kind;
    int64_t blocks, rows, columns; /* of items */
    /* Lowered to first_index plus a bad item's row-major index. NULL if none can be bad. */
    uint64_t *first_bad;
    int64_t first_index;
    union {
        nd_intake_pass intake;
        nd_panel_pass part;
        nd_scale_pass scale;
        nd_surgery_pass surgery;
    };
} nd_pass;

enum { ND_DIGIT_BITS = 11, ND_DIGITS = 1 << ND_DIGIT_BITS };

/* Among the weights that are alive and have the cut's prefix, counts the values of one digit. */
typedef struct {
    int64_t size;
    const float *saliency;
    const uint8_t *mask;
    nd_cutoff cut;
    int word, shift;
    uint64_t *counts; /* [ND_DIGITS], added to */
} nd_digit_histogram;

typedef struct {
    nd_status (*pass)(nd_stream *stream, const nd_pass *pass);
    nd_status (*count)(nd_stream *stream, const nd_digit_histogram *histogram);
} nd_prune_kernels;

extern const nd_prune_kernels nd_prune_cpu, nd_prune_cuda;

static inline const nd_prune_kernels *nd_prune_for(const nd_device *device)
{
    return ND_FOR_BACKEND(device, &nd_prune_cpu, &nd_prune_cuda);
}

static inline nd_status nd_pass_run(nd_stream *stream, const nd_pass *pass)
{
    return nd_prune_for(stream->device)->pass(stream, pass);
}

ND_END_C
