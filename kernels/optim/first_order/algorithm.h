/* The first-order optimizers: their hyperparameters and the state that each one keeps. */
#pragma once

#include "kernels/optim/tensor.h"

ND_BEGIN_C

typedef enum {
    ND_SGD,
    ND_ADAM,
    ND_ADAMW,
    ND_RMSPROP,
    ND_ADAGRAD,
    ND_LION,
    ND_LAMB,
    ND_LARS,
    ND_ADEMAMIX,
} nd_algorithm;

/* Checked by the caller. What an algorithm does not have is zero. */
typedef struct {
    double lr, betas[3], eps, weight_decay;
    double momentum, dampening, alpha, lr_decay, initial_accumulator_value;
    int64_t t_alpha, t_beta3;
    bool nesterov, amsgrad, decoupled_weight_decay, centered, maximize, skip_zeros;
    double max_unorm;            /* 0 is off */
    int64_t percentile_clipping; /* 100 is off */
} nd_first_order_hyper;

enum {
    ND_STATE_BLOCK = 256,
    ND_SIGNED_CODE_OF_ZERO = 127,
    ND_UNSIGNED_CODE_OF_ZERO = 0,
    ND_CODE_OF_ONE = 255,
    ND_HISTORY_LENGTH = 100, /* squared gradient norms that percentile clipping keeps */
    ND_MAX_STATE_ARRAYS = 3,
};

/* A tensor's arrays are those below, then the scales of each in 8 bits, then the f32 history. */
enum { ND_SCALES = ND_MAX_STATE_ARRAYS, ND_HISTORY = 2 * ND_MAX_STATE_ARRAYS };

/* One array of state, with an element for each of the parameter's.
 *
 *                       array 0            array 1                array 2
 *   sgd, lars           b (with momentum)
 *   adam, adamw, lamb   m                  v                      max v (with amsgrad)
 *   rmsprop             v                  mean g (if centered)   b (with momentum)
 *   adagrad             v
 *   lion                m
 *   ademamix            m                  v                      slow m */
typedef struct {
    const char *name;   /* torch's; NULL where the algorithm has no such array */
    bool is_unsigned;   /* which code book its 8-bit form uses */
    bool from_gradient; /* its first step sets it rather than updates it */
} nd_state_array;

/* ND_MAX_STATE_ARRAYS of them. */
const nd_state_array *nd_state_arrays_of(nd_algorithm algorithm);
/* Bit i is set if a step with these hyperparameters reads and writes array i. */
unsigned nd_state_arrays_in_use(nd_algorithm algorithm, const nd_first_order_hyper *hyper);

ND_END_C
