/* What an optimizer keeps between steps. An nd_state is some state arrays and a count of steps.
 * Each parameter has one, and so does each group of an algorithm whose state spans parameters. */
#pragma once

#include "server/engine/scratch.h"
#include "server/optim/family.h"

/* A family numbers its own arrays from 0, below the master copy that any parameter can have. Sets
 * of arrays are masks, with a bit for each. */
enum { ND_MASTER_ARRAY = ND_FAMILY_ARRAYS, ND_ARRAY_COUNT };

typedef struct nd_state nd_state;

/* What follows the state's name and a colon in a state file, and the array's dtype and shape. */
typedef struct {
    char name[32];
    nd_spec spec;
} nd_array_form;

/* What a family has its parameters keep, or its groups. */
struct nd_state_layout {
    /* The arrays that a step with hyper uses; with NULL, those that any step could. */
    unsigned (*uses)(const nd_state *state, const nd_settled *hyper);
    nd_array_form (*form)(const nd_state *state, int array);
    /* Refuses imported state that no run of so many steps could have left, or that a step could
     * not safely use. The state has the arrays that it needs, in their forms. */
    nd_status (*validate)(const nd_state *state, int64_t steps, nd_scratch *scratch);

    /* Optional: the arrays that their first step sets rather than updates. */
    unsigned (*starts_blank)(const nd_state *state);
    /* Optional: fills an array as it is before any step, if that is not with zeros. */
    nd_status (*start)(const nd_state *state, int array, nd_scratch *scratch);
};

struct nd_state {
    const nd_state_layout *layout;
    const nd_algorithm_row *algorithm;
    const char *name; /* borrowed from its optimizer, like the next three */
    const nd_scalar *settings;
    const nd_settled *hyper;  /* its group's */
    const nd_state *of_group; /* NULL unless it is a parameter's, whose group has state too */
    size_t group;
    nd_state_kind kind;
    nd_spec spec;  /* a group's is that of its parameters end to end, in f32 */
    int64_t count; /* of spec's elements */
    int64_t steps;
    /* Held. An array that a step's own hyperparameters call for is added by that step. */
    nd_block *arrays[ND_ARRAY_COUNT];
    unsigned blank;     /* those that start blank, and have yet to be stepped */
    unsigned unstarted; /* those that are reserved, and hold an earlier owner's bytes */
    unsigned added;     /* those that the step under way brought, and takes back if it fails */

    nd_buffer *buffer; /* the parameter's; NULL for a group */
    /* Its P.grad as last found, or NULL; good while the buffers' count of removals is this. */
    nd_buffer *grad;
    uint64_t grad_as_of;
};

/* The arrays that it has; and those that a step with hyper uses, or with NULL that any could. */
unsigned nd_state_has(const nd_state *state);
unsigned nd_state_uses(const nd_state *state, const nd_settled *hyper);
unsigned nd_state_starts_blank(const nd_state *state);
nd_array_form nd_state_form(const nd_state *state, int array);
/* bad_argument, in the words of an import, unless it has all of the arrays. */
nd_status nd_state_require(const nd_state *state, unsigned arrays);

static inline void *nd_state_data(const nd_state *state, int array)
{
    return state->arrays[array] ? state->arrays[array]->data : NULL;
}

/* Adds those of the arrays that it lacks. The scratch keeps them alive too, so they can be dropped
 * at any time. */
nd_status nd_state_reserve(nd_state *state, unsigned arrays, nd_scratch *scratch);
/* Fills what has been reserved, as it is before any step. A master is made from the buffer. */
nd_status nd_state_start(nd_state *state, nd_scratch *scratch);
/* Adds one array with the contents of block, which it shares if that lies in the right memory. */
nd_status nd_state_adopt(nd_state *state, int array, nd_block *block, nd_scratch *scratch);
void nd_state_drop(nd_state *state, unsigned arrays);
