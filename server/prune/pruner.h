/* A client's named pruners. All of this runs in the client's turn.
 *
 * A pruner is a window of gradients and nothing else: every result is computed from it afresh, so
 * asking for one changes nothing. Only the first `gradients` rows have been written for good; a
 * request fills the next ones and counts them last. */
#pragma once

#include "kernels/prune/window.h"
#include "server/engine/op.h"

typedef struct {
    int64_t size, m, block, grad_topk;
    double damp;
    bool compensated, paged;
    int64_t workspace;
    double ttl; /* seconds unused after which it goes; 0 for never */
} nd_pruner_settings;

typedef struct {
    nd_resource resource; /* first, so that a pointer to it is one to the pruner */
    nd_pruner_settings settings;
    nd_gradients window;
    int64_t gradients;
    nd_block *values;
    nd_block *indices, *mask; /* or NULL */
    nd_charge record;
} nd_pruner;

/* Each works on the pruner that is its call's subject. The first two have reports. */
extern const nd_op nd_pruner_define_op, nd_pruner_gradients_op, nd_pruner_prune_op,
    nd_pruner_solve_op, nd_pruner_terms_op;

/* Both count a use of the pruner, which restarts its ttl. */
void nd_pruner_touch(nd_pruner *pruner);
nd_status nd_pruner_find(nd_client *client, const char *name, nd_pruner **out);
/* Takes a hold on the draft's blocks, and the place of any pruner of that name. */
nd_status nd_pruner_attach(nd_client *client, const char *name, const nd_pruner *draft);

/* Appends its name, settings and progress as a JSON object. */
void nd_pruner_print(const nd_pruner *pruner, nd_text *out);

static inline const uint8_t *nd_pruner_mask(const nd_pruner *pruner)
{
    return pruner->mask ? pruner->mask->data : NULL;
}

/* ---- Snapshots ---- */

/* Adds "values", and "indices" and "mask" if it has those. They hold only the gradients that have
 * come, and with what nd_pruner_print gives they are all that there is to save. */
nd_status nd_pruner_list_tensors(const nd_pruner *pruner, nd_operands *out);
/* Makes the pruner that was printed as text. The caller fills its tensors, and then validates it.
 */
nd_status nd_pruner_restore(nd_client *client, const char *name, const char *text);
/* Refuses contents that a kernel could not safely use. */
nd_status nd_pruner_validate(nd_client *client, const nd_pruner *pruner);

/* ---- What the ops share ---- */

/* The range keeps 1 / damp, which bounds the diagonal, within f32. */
#define ND_DAMP_ROW "damp", ND_ARGUMENT_REAL, {.real = 1e-5}, .min = 1e-30, .max = 1e30
#define ND_PRUNER_TTL_ROW "ttl", ND_ARGUMENT_REAL, .min = 0.001, .max = INFINITY

/* Finds the frame's pruner, and has the scratch lend resident memory from here on. */
nd_status nd_pruner_enter(nd_frame *frame, nd_pruner **out);

/* These fail with bad_argument unless the input of that name is of floats, or has size elements. */
nd_status nd_pruner_check_floats(const char *name, const nd_spec *spec);
nd_status nd_pruner_check_size(const char *name, const nd_spec *spec, int64_t size);
