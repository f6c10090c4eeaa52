/* Elementwise passes between a caller's tensors and the kernels that must be able to trust them.
 * Pointers are the stream's device's, and count may be 0. Work is queued and not waited for. */
#pragma once

#include "common/element.h"
#include "kernels/sparse/sparse.h"

ND_BEGIN_C

typedef enum {
    ND_FIND_NAN,       /* in src, of f32, f16 or bf16; there is no dst */
    ND_NARROW_INDICES, /* rows of pattern, from any integer dtype to uint16_t; i16 is unsigned */
    ND_WIDEN_INDICES,  /* from uint16_t to int32_t; there is no first_bad */
} nd_validation_kind;

typedef struct {
    nd_validation_kind kind;
    int64_t count;
    nd_dtype dtype; /* of src */
    const void *src;
    void *dst;
    nd_pattern pattern;
    uint64_t *first_bad; /* lowered to the first NaN, or the first index outside its block */
} nd_validation_task;

ND_MATH int64_t nd_load_index(nd_dtype dtype, const void *array, int64_t i)
{
    return dtype == ND_I16 ? ((const uint16_t *)array)[i] : nd_load_integer(dtype, array, i);
}

/* The block that an entry belongs to, counted through any number of rows. */
ND_MATH nd_span nd_span_of_entry(const nd_pattern *pattern, int64_t entry)
{
    return nd_pattern_span(pattern, entry % nd_pattern_entries(pattern) / pattern->kept);
}

/* False if element i is bad. It is read once, so what is written is what was judged. */
ND_MATH bool nd_validate_element(const nd_validation_task *task, int64_t i)
{
    if (task->kind == ND_FIND_NAN) return !isnan(nd_load_f32(task->dtype, task->src, i));
    if (task->kind == ND_WIDEN_INDICES) {
        ((int32_t *)task->dst)[i] = ((const uint16_t *)task->src)[i];
        return true;
    }
    const uint16_t largest = (uint16_t)(nd_span_of_entry(&task->pattern, i).length - 1);
    const uint64_t index = (uint64_t)nd_load_index(task->dtype, task->src, i);
    ((uint16_t *)task->dst)[i] = (uint16_t)ND_MIN(index, largest);
    return index <= largest;
}

ND_END_C
