/* A family is the algorithms that keep the same kind of state and step with the same kernels. Its
 * table is all that defining, stepping, exporting and importing know of them. */
#pragma once

#include "server/optim/step_context.h"

struct nd_family {
    const nd_state_layout *parameters;
    /* NULL, or each group keeps state too. Then the groups' members and their order shape the
     * state, and a step needs every gradient. */
    const nd_state_layout *groups;
    /* NULL if the state can be kept in 8 bits, and otherwise why not. */
    const char *why_not_8bit;

    /* Optional: what is wrong with these values together, or NULL. */
    const char *(*contradiction)(const nd_algorithm_row *algorithm, const nd_hyper *hyper);
    /* The work may still be queued on return. Unless the device has faulted, a failure has written
     * nothing. */
    nd_status (*step)(nd_step_context *context);
};

extern const nd_family nd_first_order_family, nd_microadam_family, nd_mfac_family;
