#include "server/optim/window.h"

#include <inttypes.h>

#include "server/ops/sparse/rows.h"

#define INDICES "window.indices"

nd_pattern nd_window_pattern(const nd_state *state)
{
    const nd_scalar *settings = state->settings;
    if (!nd_window_is_sparse(state)) return nd_pattern_of_count(state->count, 1, 1);
    return nd_pattern_of_density(state->count, (int)settings[ND_SET_TOPK_BLOCK].integer,
                                 settings[ND_SET_DENSITY].real);
}

nd_array_form nd_window_form(const nd_state *state, int array, nd_dtype values)
{
    const nd_pattern pattern = nd_window_pattern(state);
    const nd_shape shape = {2, {nd_window_length(state), nd_pattern_entries(&pattern)}};
    /* There is no u16 on the wire, so indices travel as their bits. */
    if (array == ND_WINDOW_INDICES) return (nd_array_form){INDICES, {ND_I16, shape}};
    return (nd_array_form){"window", {values, shape}};
}

nd_status nd_window_validate(const nd_state *state, int64_t steps, nd_scratch *scratch)
{
    /* Where state spans groups, no parameter or group ever misses a step. */
    if (state->algorithm->family->groups ? state->steps != steps : state->steps > steps)
        return nd_fail(ND_BAD_ARGUMENT,
                       "\"%.200s:step\" in the state file is %" PRId64
                       ", but the optimizer's step is %" PRId64,
                       state->name, state->steps, steps);
    const nd_block *indices = state->arrays[ND_WINDOW_INDICES];
    if (!indices || !indices->bytes) return nd_ok();
    const nd_sparse_task task = {.pattern = nd_window_pattern(state),
                                 .rows = ND_MIN(state->steps, nd_window_length(state)),
                                 .indices = indices->data};
    int64_t bad;
    ND_TRY(nd_find_bad_entry(scratch, &task, true, &bad));
    if (bad < 0) return nd_ok();

    uint16_t index;
    ND_TRY(nd_block_fetch(indices, scratch->stream, bad * sizeof index, &index, sizeof index));
    const int64_t entries = nd_pattern_entries(&task.pattern), entry = bad % entries;
    const int length = nd_pattern_span(&task.pattern, entry / task.pattern.kept).length;
    return nd_fail(ND_BAD_ARGUMENT,
                   "\"%.200s:" INDICES "\" in the state file: entry %" PRId64 " of row %" PRId64
                   " has the index %d, which is %s its block of %d",
                   state->name, entry, bad / entries, index,
                   index >= length ? "outside" : "repeated or out of order in", length);
}
