/* What the families that keep a window of m past gradients share. */
#pragma once

#include "server/optim/state.h"

#define ND_WINDOW_SETTINGS(m) ND_USUAL_SETTINGS(false), [ND_SET_M] = ND_WHOLE(m)
#define ND_SPARSE_SETTINGS(block)                                                                  \
    [ND_SET_DENSITY] = ND_REAL(0.01), [ND_SET_TOPK_BLOCK] = ND_WHOLE(block)

static inline int64_t nd_window_length(const nd_state *state)
{
    return state->settings[ND_SET_M].integer;
}

static inline bool nd_window_is_sparse(const nd_state *state)
{
    return state->settings[ND_SET_DENSITY].given;
}

/* A dense window has an entry for every element. */
nd_pattern nd_window_pattern(const nd_state *state);
/* Of the indices, or of values of that dtype. */
nd_array_form nd_window_form(const nd_state *state, int array, nd_dtype values);
/* Refuses a count of steps that cannot be, in an optimizer that has taken so many; and indices that
 * no step could have written, in the rows that the state's steps filled. */
nd_status nd_window_validate(const nd_state *state, int64_t steps, nd_scratch *scratch);
