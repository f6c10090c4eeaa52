/* A step as a request gives it, before its optimizer is known. */
#pragma once

#include "server/engine/operand.h"
#include "server/optim/hyper.h"

enum {
    ND_STEP_NUMBER,
    ND_GRAD_SCALE,
    ND_CLIP_NORM,
    ND_CHECK,
    ND_RETURN,
    ND_WORKER,
    ND_STEP_OPTIONS
};

/* return=params, which the state route takes too. */
extern const nd_argument *const nd_return_argument;
/* worker, which withdrawing takes too. */
extern const nd_argument *const nd_worker_argument;

typedef struct {
    nd_scalar options[ND_STEP_OPTIONS];
    nd_hypers all_groups;
    nd_hypers *groups; /* NULL unless they were given */
    size_t group_count;
    /* By parameter; a lone one may have no name. Unless they are listed, each P uses P.grad, or
     * for a worker P.grad.W. */
    nd_operands grads;
    bool grads_listed;
    nd_charge host; /* for the groups and the list of gradients */
} nd_step_arguments;

/* Charges host, unless that is NULL. */
void nd_step_arguments_open(nd_step_arguments *arguments, nd_account *host);
void nd_step_arguments_close(nd_step_arguments *arguments);

/* The key of an option that would make the two steps end differently, or NULL. */
const char *nd_step_options_differ(const nd_step_arguments *a, const nd_step_arguments *b);

/* Any key but grads. */
nd_status nd_step_set_text(nd_step_arguments *arguments, const char *key, const char *value);
nd_status nd_step_set_json(nd_step_arguments *arguments, const cJSON *member);
