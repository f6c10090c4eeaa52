/* What the step and the inverse-Fisher product both do with a window. */
#pragma once

#include "kernels/optim/mfac/passes.h"

/* So many rows from first on, as a window of their own. */
nd_window nd_window_rows(const nd_window *window, int64_t first, int64_t rows);

/* The live rows of a sparse window, beside a dense array of as many. */
nd_sparse_task nd_window_beside(const nd_window *window, nd_dtype dtype, void *dense);

/* Writes the live rows of a sparse window out in full. */
nd_status nd_window_expand(nd_stream *stream, const nd_window *window, float *dense);

/* Bytes of scratch that are enough for any of the window's passes over so many vectors, and for
 * either of the two below. */
size_t nd_window_scratch(const nd_device *device, const nd_window *window, int64_t vectors);

/* Factors the lower triangle of a, [live, live], in place. */
nd_status nd_window_factor(nd_stream *stream, const nd_window *window, double *a, int32_t *minor,
                           void *scratch);

/* Solves A c = b, where both are [vectors, live]. */
nd_status nd_window_solve(nd_stream *stream, const nd_window *window, const double *factor,
                          int64_t vectors, const double *b, double *c, void *scratch);
