/* Runs M-FAC on groups that live on the host, with the back end under test.
 *
 * Each call sends every array, poisons the workspace, and fetches every array again. Guard zones
 * and inputs must come back unchanged. */
#pragma once

#include "kernels/optim/mfac/mfac.h"
#include "tests/support/array.h"
#include "tests/support/random.h"

extern test_random rig_random;

double get(const array *a, int64_t i);
void set(array *a, int64_t i, double value);

typedef struct {
    int64_t count;
    nd_dtype dtype, grad_dtype;
    bool master;
} layout;

typedef struct {
    array param, master, grad;
} tensor;

/* The window is dense if block is 0. */
typedef struct {
    int64_t m;
    int block;
    double density;
    bool bf16;
} settings;

typedef struct {
    settings settings;
    int64_t count, entries; /* of a row */
    int64_t steps;          /* taken so far */
    double lr, weight_decay, damp;
    tensor *tensors;
    size_t tensor_count;
    array values, indices, gram, error;
} group;

/* With random weights, damp 1e-6 and no steps taken. */
group group_open(settings how, const layout *layouts, size_t count);
/* Of one f32 tensor. */
group group_of(settings how, int64_t count);
void group_close(group *g);
uint16_t *indices_of(const group *g);
int64_t live_rows(const group *g);
/* Of every array but the gradients. */
uint64_t group_digest(const group *g);

/* How alike a group's gradients are. */
typedef enum { INDEPENDENT, NEARLY_DEPENDENT, REPEATED, TIED, KINDS } kind;

/* The gradients for the next step. */
void draw_gradients(group *g, kind how);

nd_step_verdict take_step(group *groups, size_t count, nd_grad_factors factors);
/* With the group's window as it stands. Returns the minor that failed, or 0. */
int32_t solve_fisher(group *g, int64_t vectors, array *x, array *y);
