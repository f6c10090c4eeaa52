/* One parameter of an optimizer, and the arrays of state that go with it. */
#pragma once

#include "server/ops/optim/definition.h"
#include "server/ops/scratch.h"

/* The arrays that a parameter can have. Sets of them are masks, with a bit for each. */
enum {
    ND_SLOT_ARRAYS = 0,
    ND_ABSMAX_ARRAYS = ND_MAX_SLOTS, /* the scales of 8-bit slots */
    ND_MASTER_ARRAY = 2 * ND_MAX_SLOTS,
    ND_HISTORY_ARRAY,
    ND_ARRAY_COUNT
};

typedef struct {
    const nd_definition *definition;
    nd_spec spec;
    nd_state_kind kind; /* a small parameter has fp32 state, whatever the definition's */
    nd_buffer *buffer;  /* once its optimizer is attached */
    /* Its P.grad as last found, or NULL; good while the buffers' count of removals is this. */
    nd_buffer *grad;
    uint64_t grad_as_of;
    int64_t steps;
    /* Held. A slot that a step's own hyperparameters call for is added by that step. */
    nd_block *arrays[ND_ARRAY_COUNT];
    /* Arrays whose first step sets them rather than updates them, and has yet to come. */
    unsigned blank;
} nd_parameter;

/* Without any arrays yet. name is for messages. */
nd_status nd_parameter_open(nd_parameter *parameter, const nd_definition *definition,
                            const char *name, const nd_spec *spec);

/* The arrays that it has, that it could have, and that a step with hyper uses. */
unsigned nd_parameter_has(const nd_parameter *parameter);
unsigned nd_parameter_allows(const nd_parameter *parameter);
unsigned nd_parameter_needs(const nd_parameter *parameter, const nd_hyper *hyper);
/* Those that are blank until their first step. */
unsigned nd_parameter_starts_blank(const nd_parameter *parameter);

/* What follows "P:" in a state file, and the array's dtype and shape. */
typedef struct {
    char name[32];
    nd_spec spec;
} nd_array_form;
nd_array_form nd_parameter_form(const nd_parameter *parameter, int array);

/* Adds those of the arrays that it lacks, as they are before any step. A master is made from
 * weights. The scratch keeps them alive too, so they can be dropped at any time. */
nd_status nd_parameter_add(nd_parameter *parameter, unsigned arrays, double initial_sum,
                           const nd_block *weights, nd_scratch *scratch);
/* Adds one array with the contents of block, which it shares if that lies in the right memory. */
nd_status nd_parameter_adopt(nd_parameter *parameter, int array, nd_block *block,
                             nd_scratch *scratch);
void nd_parameter_drop(nd_parameter *parameter, unsigned arrays);
