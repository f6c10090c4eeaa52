/* The functions of microadam.h that are for codes alone. */
#pragma once

#include "kernels/optim/microadam/microadam.h"

nd_status nd_minmax4_encode_cpu(nd_stream *stream, nd_dtype dtype, const void *x,
                                const nd_minmax4 *to, uint64_t *first_bad, void *workspace);
nd_status nd_minmax4_decode_cpu(nd_stream *stream, const nd_minmax4 *from, float alpha,
                                nd_dtype dtype, const void *addend, void *y);
