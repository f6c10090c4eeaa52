/* What the families that keep a window of m past gradients share. */
#pragma once

#include "kernels/sparse/sparse.h"
#include "server/optim/state.h"

/* Their first arrays. Only a sparse window has indices and an error. */
enum { ND_WINDOW_VALUES, ND_WINDOW_INDICES, ND_WINDOW_ERROR, ND_WINDOW_ARRAYS };

static inline int64_t nd_window_length(const nd_definition *definition)
{
    return definition->settings[ND_SET_M].integer;
}

static inline bool nd_window_is_sparse(const nd_definition *definition)
{
    return definition->settings[ND_SET_DENSITY].given;
}

/* A dense window has an entry for every element. */
nd_pattern nd_window_pattern(const nd_state *state);
/* Of the indices, or of values of that dtype. */
nd_array_form nd_window_form(const nd_state *state, int array, nd_dtype values);
/* Refuses indices that no step could have written, in the rows that the state's steps filled. */
nd_status nd_window_validate(const nd_state *state, nd_scratch *scratch);
/* The failure for a state whose count cannot be, in an optimizer that has taken so many steps. */
nd_status nd_window_refuse_count(const nd_state *state, int64_t steps);
