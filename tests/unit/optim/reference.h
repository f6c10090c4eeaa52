/* A step in float64, written from the formulas and sharing no arithmetic with the kernels. */
#pragma once

#include "tests/unit/optim/rig.h"

/* Steps the model, and fails unless the verdict and every array are what the reference makes of
 * the same start, give or take f32's rounding. name is for the message. */
void step_and_compare(model *m, const char *name);
