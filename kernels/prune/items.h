/* What each of the pruner's passes does to one item, for both back ends. False means a bad item,
 * for which something is stored all the same. */
#pragma once

#include <float.h>

#include "common/element.h"
#include "kernels/prune/prune.h"

typedef struct {
    int64_t block, row, column;
    int64_t index; /* row-major */
} nd_item;

ND_MATH bool nd_is_alive(const uint8_t *mask, int64_t element)
{
    return !mask || mask[element];
}

/* Before CUDA 12.8 the optimizer may never finish a pass that loads like this and then tests the
 * dtype again. It cannot see through a volatile, which other compilers need not pay for. */
#if defined(__CUDA_ARCH__) && __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
typedef volatile double nd_loaded;
#else
typedef double nd_loaded;
#endif

/* Of f32 or f64. */
ND_MATH double nd_load_working(nd_dtype dtype, const void *array, int64_t i)
{
    const nd_loaded value =
        dtype == ND_F32 ? (double)((const float *)array)[i] : ((const double *)array)[i];
    return value;
}

ND_MATH void nd_store_working(nd_dtype dtype, void *array, int64_t i, double value)
{
    if (dtype == ND_F32)
        ((float *)array)[i] = (float)value;
    else
        ((double *)array)[i] = value;
}

/* ---- Gradients as they arrive ---- */

ND_MATH bool nd_admit_value(const nd_intake_pass *p, int64_t index, int64_t element)
{
    const float value = nd_load_f32(p->dtype, p->given, index);
    p->values[index] = nd_is_alive(p->mask, element) ? value : 0;
    return isfinite(value);
}

ND_MATH bool nd_admit_entry(const nd_intake_pass *p, nd_item at)
{
    const nd_span span = nd_pattern_span(&p->pattern, at.column / p->pattern.kept);
    return nd_admit_value(p, at.index, span.start + p->indices[at.index]);
}

/* ---- Panels ---- */

/* The items are the panel's elements. */
ND_MATH bool nd_load_dense(const nd_panel_pass *p, nd_item at)
{
    const float *gradient = p->window.values + (p->panel.first_row + at.row) * p->window.size;
    const float value = gradient[nd_panel_element(&p->panel, &p->window, at.block, at.column)];
    if (p->dtype == ND_F32)
        ((float *)p->data)[at.index] = value;
    else
        ((double *)p->data)[at.index] = (double)value;
    return true;
}

/* The items are the entries of the panel's blocks and rows. It starts as zeros. */
ND_MATH bool nd_load_entry(const nd_panel_pass *p, nd_item at)
{
    const int64_t entry = (p->panel.first_row + at.row) * nd_gradient_width(&p->window) +
                          (p->panel.first_block + at.block) * p->window.pattern.kept + at.column;
    const int64_t column = p->window.indices[entry] - p->panel.first_column;
    if (column >= 0 && column < p->panel.columns)
        nd_store_working(p->dtype, p->data, nd_panel_offset(&p->panel, at.block, at.row, column),
                         (double)p->window.values[entry]);
    return true;
}

/* A difference below this share of its terms has no correct digit, whatever its sign. */
ND_MATH double nd_noise_of(nd_dtype dtype)
{
    return 16 * (dtype == ND_F32 ? (double)FLT_EPSILON : DBL_EPSILON);
}

/* The items are the matrices' elements, which hold a Gram product that was subtracted from zero. */
ND_MATH bool nd_damp(const nd_panel_pass *p, nd_item at)
{
    const double product = -nd_load_working(p->dtype, p->matrices, at.index);
    const double shift = at.row == at.column ? (double)p->window.m * p->damp : 0;
    const bool lost = p->needs_damping && shift > 0 && shift < nd_noise_of(p->dtype) * product;
    nd_store_working(p->dtype, p->matrices, at.index, lost ? (double)NAN : shift + product);
    return true;
}

/* The items are the pivots of the factors, which are data, and the matrices are what was factored.
 * Rounding can leave a positive pivot in a matrix that is singular to working precision. Such a
 * pivot becomes NaN, as if the factorization had failed. */
ND_MATH bool nd_validate_pivot(const nd_panel_pass *p, nd_item at)
{
    const int64_t i = at.index * p->order + at.column;
    const double root = nd_load_working(p->dtype, p->data, i);
    if (root * root < nd_noise_of(p->dtype) * nd_load_working(p->dtype, p->matrices, i))
        nd_store_working(p->dtype, p->data, i, (double)NAN);
    return true;
}

ND_MATH bool nd_store_diagonal(const nd_panel_pass *p, nd_item at, double value)
{
    const float rounded = (float)value;
    p->diagonal[nd_panel_element(&p->panel, &p->window, at.block, at.column)] = rounded;
    return rounded > 0 && value * p->damp < 1.01;
}

/* The items are the blocks' columns, and the matrices are the inverses of m F. */
ND_MATH bool nd_direct_diagonal(const nd_panel_pass *p, nd_item at)
{
    const double inverse = nd_load_working(p->dtype, p->matrices, at.index * p->order + at.column);
    return nd_store_diagonal(p, at, (double)p->window.m * inverse);
}

/* The items are the columns of a panel of W. */
ND_MATH bool nd_woodbury_diagonal(const nd_panel_pass *p, nd_item at)
{
    const int64_t top = nd_panel_offset(&p->panel, at.block, 0, at.column);
    double squares = 0;
    for (int64_t row = 0; row < p->panel.rows; row++) {
        const double w = nd_load_working(p->dtype, p->data, top + row * p->panel.columns);
        squares += w * w;
    }
    return nd_store_diagonal(p, at, (1 - squares) / p->damp) && 1 - squares > nd_noise_of(p->dtype);
}

/* The items are the elements of a panel of W, and the matrices are L. */
ND_MATH bool nd_term(const nd_panel_pass *p, nd_item at)
{
    const int64_t pivot = (at.block * p->order + at.row) * p->order + at.row;
    const double root = nd_load_working(p->dtype, p->matrices, pivot);
    const float v = (float)(root / p->damp * nd_load_working(p->dtype, p->data, at.index));
    const float q = (float)(root / p->damp * root);
    p->v[at.row * p->window.size + nd_panel_element(&p->panel, &p->window, at.block, at.column)] =
        v;
    if (p->panel.first_column + at.column == 0)
        p->q[at.row * nd_gradient_blocks(&p->window) + p->panel.first_block + at.block] = q;
    return isfinite(v) && isfinite(q) && (double)q > 0.99 * (double)p->window.m;
}

ND_MATH bool nd_scale(const nd_scale_pass *p, int64_t i)
{
    const double value = p->scale * nd_load_real(p->from, p->src, i);
    return nd_store_real(p->to, p->dst, i, value) && isfinite(value);
}

/* ---- Optimal Brain Surgeon ---- */

ND_MATH bool nd_saliency(const nd_surgery_pass *p, int64_t i)
{
    const double weight = nd_load_real(p->dtype, p->weights, i);
    p->saliency[i] = (float)(weight * weight / (2 * (double)p->diagonal[i]));
    return isfinite(weight);
}

/* A saliency is never negative, so its bits are in its order. */
ND_MATH bool nd_cutoff_takes(const nd_cutoff *cut, float saliency, int64_t i)
{
    const uint64_t bits = nd_f32_bits(saliency) & cut->known[0];
    if (!cut->takes_any || bits > cut->prefix[0]) return false;
    return bits < cut->prefix[0] || ((uint64_t)i & cut->known[1]) <= cut->prefix[1];
}

/* The digit that a weight counts towards, or -1. */
ND_MATH int nd_counted_digit(const nd_digit_histogram *histogram, int64_t i)
{
    const nd_cutoff *cut = &histogram->cut;
    const uint64_t bits = nd_f32_bits(histogram->saliency[i]), index = (uint64_t)i;
    const bool counts = nd_is_alive(histogram->mask, i) &&
                        (bits & cut->known[0]) == cut->prefix[0] &&
                        (index & cut->known[1]) == cut->prefix[1];
    return counts ? (int)((histogram->word ? index : bits) >> histogram->shift & (ND_DIGITS - 1))
                  : -1;
}

/* Leaves in shift what the inverse is to be applied to. */
ND_MATH bool nd_drop(const nd_surgery_pass *p, int64_t i)
{
    const bool alive = nd_is_alive(p->mask, i);
    const bool dropped = alive && nd_cutoff_takes(&p->cut, p->saliency[i], i);
    p->new_mask[i] = alive && !dropped;
    p->shift[i] =
        dropped ? (float)(-nd_load_real(p->dtype, p->weights, i) / (double)p->diagonal[i]) : 0;
    return true;
}

ND_MATH bool nd_correct(const nd_surgery_pass *p, int64_t i)
{
    const double moved = nd_load_real(p->dtype, p->weights, i) + (double)p->shift[i];
    return nd_store_real(p->dtype, p->new_weights, i, p->new_mask[i] ? moved : 0);
}

/* kind is the pass's own, apart so that it can be a constant. */
ND_MATH bool nd_pass_item(nd_pass_kind kind, const nd_pass *pass, nd_item at)
{
    switch (kind) {
    case ND_PASS_ADMIT: return nd_admit_value(&pass->intake, at.index, at.column);
    case ND_PASS_ADMIT_ENTRIES: return nd_admit_entry(&pass->intake, at);
    case ND_PASS_LOAD: return nd_load_dense(&pass->part, at);
    case ND_PASS_LOAD_ENTRIES: return nd_load_entry(&pass->part, at);
    case ND_PASS_DAMP: return nd_damp(&pass->part, at);
    case ND_PASS_PIVOTS: return nd_validate_pivot(&pass->part, at);
    case ND_PASS_DIRECT_DIAGONAL: return nd_direct_diagonal(&pass->part, at);
    case ND_PASS_WOODBURY_DIAGONAL: return nd_woodbury_diagonal(&pass->part, at);
    case ND_PASS_TERMS: return nd_term(&pass->part, at);
    case ND_PASS_SCALE: return nd_scale(&pass->scale, at.index);
    case ND_PASS_SALIENCY: return nd_saliency(&pass->surgery, at.index);
    case ND_PASS_DROP: return nd_drop(&pass->surgery, at.index);
    default: return nd_correct(&pass->surgery, at.index);
    }
}

/* How many elements an item reads, roughly. */
ND_MATH int64_t nd_pass_depth(const nd_pass *pass)
{
    return pass->kind == ND_PASS_WOODBURY_DIAGONAL ? pass->part.panel.rows : 1;
}
