/* A family is the algorithms that keep the same kind of state and step with the same kernels. Its
 * table is all that defining, stepping, exporting and importing know of them. */
#pragma once

#include <float.h>

#include "kernels/optim/first_order/algorithm.h"
#include "kernels/optim/mfac/mfac.h"
#include "kernels/optim/microadam/microadam.h"
#include "server/optim/setting.h"

/* The most algorithms that a family has, and the most hyperparameters that an algorithm has. */
enum { ND_MAX_ALGORITHMS = 9, ND_MAX_HYPERS = 16 };

typedef struct nd_family nd_family;
typedef struct nd_state_layout nd_state_layout;
typedef struct nd_step_context nd_step_context;

/* A group's hyperparameters as its family's kernels take them. */
typedef union {
    nd_first_order_hyper first_order;
    nd_microadam_hyper microadam;
    nd_mfac_hyper mfac;
} nd_settled;

/* A hyperparameter. Reading, checking, printing and settling it all follow from its row. A step is
 * read before its optimizer is known, so rows of one name must have one argument. */
typedef struct {
    nd_argument argument;
    size_t
        offset; /* in the family's struct, of a bool, an int64_t, a double or an array of those */
    nd_scalar defaults[ND_MAX_ALGORITHMS]; /* those algorithms have it whose default is given */
    unsigned required; /* a bit for each algorithm whose default does not count */
    bool fixed;        /* state starts from it, so a step cannot change it */
} nd_hyper_row;

typedef struct {
    const char *name;
    const char *doc;
    const nd_family *family;
    nd_scalar settings[ND_SETTING_COUNT]; /* it has exactly those that are given */
} nd_algorithm_row;

struct nd_family {
    /* Both end with a row that has no name. */
    const nd_algorithm_row *algorithms;
    const nd_hyper_row *hypers;

    const nd_state_layout *parameters;
    /* NULL, or each group keeps state too. Then the groups' members and their order shape the
     * state, and a step needs every gradient. */
    const nd_state_layout *groups;
    /* NULL if the state can be kept in 8 bits, and otherwise why not. */
    const char *why_not_8bit;

    /* Optional: what is wrong with these values together, or NULL. */
    const char *(*contradiction)(int algorithm, const nd_settled *hyper);
    /* Queues the kernels, and never waits. Unless the device has faulted, a failure has written
     * nothing. */
    nd_status (*enqueue)(nd_step_context *context);
    /* Optional. After the wait, words a refusal for which no gradient's NaN or infinity is to
     * blame. */
    nd_status (*finish)(const nd_step_context *context, const nd_step_verdict *verdict);
};

/* Its number in its family. */
static inline int nd_algorithm_id(const nd_algorithm_row *algorithm)
{
    return (int)(algorithm - algorithm->family->algorithms);
}

extern const nd_family nd_first_order_family, nd_microadam_family, nd_mfac_family;

/* For writing the tables. The kernels compute in f32, where anything above FLT_MAX is infinite. */
// clang-format off
#define ND_AMOUNT ND_ARGUMENT_REAL, .max = FLT_MAX
#define ND_LR {"lr", ND_AMOUNT, .doc = "learning rate"}
#define ND_BETAS {"betas", ND_ARGUMENT_REALS, .max = 1, \
                  .doc = "decay rates of the running averages, each below 1"}
#define ND_EPS {"eps", ND_AMOUNT, .doc = "added to the denominator"}
#define ND_WEIGHT_DECAY {"weight_decay", ND_AMOUNT, .doc = "applied as the algorithm says"}
#define ND_ALPHA {"alpha", ND_AMOUNT, .doc = "rmsprop's decay rate; ademamix's slow average's " \
                  "weight; the share of microadam's error that a step applies"}

#define ND_OFF {true}
#define ND_REAL(value) {true, .real = (value)}
#define ND_WHOLE(value) {true, .integer = (value)}
#define ND_LIST(count, ...) {true, .list = {count, {__VA_ARGS__}}}
#define ND_USUAL_SETTINGS(master) \
    [ND_SET_STATE] = {true, .choice = ND_STATE_FP32}, [ND_SET_MASTER] = {true, .flag = (master)}, \
    [ND_SET_PAGED] = ND_OFF, [ND_SET_MIN_8BIT_SIZE] = ND_WHOLE(4096), \
    [ND_SET_WORKERS] = ND_WHOLE(1), [ND_SET_TIMEOUT] = ND_REAL(300)
// clang-format on
