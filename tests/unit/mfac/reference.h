/* M-FAC on the host, sharing nothing with the kernels: top-k by sorting, and F^-1 by elimination in
 * long double, on F itself where that is the smaller matrix. */
#pragma once

#include "tests/unit/mfac/rig.h"

/* The live rows in full, [live, count]. The caller frees them. */
double *rows_in_full(const group *g);

/* Replaces each vector of x by its product with F^-1. */
void apply_inverse_fisher(const group *g, int64_t vectors, double *x);

/* Brings the state to where so many more steps would, but leaves the weights. */
void skip_steps(group *g, int64_t steps, kind how);

/* Steps with the gradients that have been drawn. The window and the error must be exact, and the
 * update within 1e-5 of its typical size. Sets each lr so that weights move by about 1. */
void step_and_compare(group *groups, size_t count, nd_grad_factors factors);
