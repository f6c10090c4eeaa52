/* Steps tensors that live on the host with the kernels of the back end under test.
 *
 * Each step sends every array, poisons the workspace, and fetches every array again. Guard zones
 * and gradients must come back unchanged. */
#pragma once

#include "kernels/optim/first_order/first_order.h"
#include "tests/support/array.h"
#include "tests/support/random.h"

enum {
    PARAM,
    MASTER,
    GRAD,
    HISTORY,
    STATE,
    ABSMAX = STATE + ND_MAX_STATE_ARRAYS,
    ARRAYS = ABSMAX + ND_MAX_STATE_ARRAYS
};

typedef struct {
    int64_t count;
    nd_dtype dtype, grad_dtype;
    nd_state_kind kind;
    bool master, paged;
} layout;

typedef struct {
    layout layout;
    nd_first_order_hyper hyper;
    int64_t steps;        /* taken so far */
    array arrays[ARRAYS]; /* those that the tensor lacks are empty */
} tensor;

typedef struct {
    nd_step_task task; /* but for its tensors */
    tensor *tensors;
    test_random random;
} model;

/* An algorithm with one choice of its own options. */
typedef struct {
    const char *name;
    nd_algorithm algorithm;
    nd_first_order_hyper hyper;
} variant;

extern const variant variants[];
extern const size_t variant_count;
const variant *variant_named(const char *name);

/* With check on and no tensors. The same calls on two models draw the same numbers. */
model model_open(nd_algorithm algorithm);
void model_close(model *m);
/* With random weights and fresh state. The result lasts until the next one is added. */
tensor *model_add(model *m, nd_first_order_hyper hyper, layout shape);
/* A tensor of about that many elements for each type of parameter and kind of state. */
void model_add_every_layout(model *m, nd_first_order_hyper hyper, int64_t count, bool paged);
/* Up to about size, over several decades, and some of them 0. */
void model_draw_gradients(model *m, double size);
nd_step_verdict model_step(model *m);
nd_step_verdict model_measure(model *m);
/* Of every array but the gradients. */
uint64_t model_digest(const model *m);

double get(const tensor *t, int which, int64_t i);
void set(tensor *t, int which, int64_t i, double value);
