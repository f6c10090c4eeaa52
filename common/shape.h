/* What a tensor is, apart from where its bytes are. Tensors are dense and row-major. */
#pragma once

#include "common/dtype.h"

ND_BEGIN_C

#define ND_MAX_RANK 8

typedef struct {
    int rank;
    int64_t dims[ND_MAX_RANK];
} nd_shape;

typedef struct {
    nd_dtype dtype;
    nd_shape shape;
} nd_spec;

/* Adds a last dimension: bad_argument if it is negative, too_large past ND_MAX_RANK. */
nd_status nd_shape_append(nd_shape *shape, int64_t dim);
/* Reads "2,3", "[2, 3]" or "(2, 3)"; "" and "[]" have no dimensions. The result is checked. */
nd_status nd_shape_parse(const char *text, nd_shape *out);

/* Every shape from outside passes here first. Afterwards no product of its dimensions and an
 * element size can overflow, not even one that leaves out a dimension of 0. */
nd_status nd_shape_check(const nd_shape *shape);

int64_t nd_shape_count(const nd_shape *shape);
/* The first rank dimensions. */
nd_shape nd_shape_prefix(const nd_shape *shape, int rank);
bool nd_shape_equal(const nd_shape *a, const nd_shape *b);

uint64_t nd_spec_bytes(const nd_spec *spec);
bool nd_spec_equal(const nd_spec *a, const nd_spec *b);

/* "[2, 3]", which is also JSON. Returned by value: use nd_shape_show(&s).text as an argument. */
typedef struct {
    char text[22 * ND_MAX_RANK];
} nd_shape_text;
nd_shape_text nd_shape_show(const nd_shape *shape);

ND_END_C
