/* Finds the weights of least saliency in the whole of a vector, without sorting or moving it. */
#pragma once

#include "kernels/prune/prune.h"

typedef struct {
    int64_t size;
    const float *saliency; /* none is negative or NaN */
    const uint8_t *mask;
    int64_t survivors; /* how many are to stay alive, if there are so many */
    uint64_t *counts;  /* [ND_DIGITS] of workspace */
} nd_choice;

/* Of equal saliencies, the lower index is taken first. Waits for the stream. */
nd_status nd_choose(nd_stream *stream, const nd_choice *choice, nd_cutoff *out);
