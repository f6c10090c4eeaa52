/* Tensors that the kernels and the reference step side by side. */
#pragma once

#include "kernels/optim/microadam/microadam.h"
#include "tests/unit/microadam/reference.h"

typedef struct {
    int64_t count, quant_block;
    nd_dtype dtype, grad_dtype;
    bool master;
} layout;

typedef struct {
    settings settings;
    int64_t steps;
    array param, master, grad, indices, values;
    packed_codes error;
    plain_adam plain;
} tensor;

typedef struct {
    window_shape shape;
    nd_grad_factors factors;
    bool refused; /* by the verdict that the next step finds */
    tensor *tensors;
    size_t count;
    test_random random;
} model;

model model_open(window_shape shape);
void model_close(model *m);
/* With random weights and a window full of NaN. The result lasts until the next one is added. */
tensor *model_add(model *m, layout l, settings s);
void model_draw_gradients(model *m, filling kind);
/* By the kernels alone. Sends and fetches every array, and checks guard zones and gradients. */
void model_step(model *m);
/* By both. State must be equal, and weights equal but for the rounding of the moments. */
void model_step_and_compare(model *m);
