/* Steps of the optimizer "run" that come from several workers. */
#pragma once

#include "tests/api/harness/api.h"

/* "run" is plain descent at a rate of 1 on "w", which starts as [0, 0]. So after a step, w is minus
 * the mean. settings may add to that. */
void define_workers(int workers, const char *settings);
void assert_weights(double first, double second);

const char *worker_path(int worker, int step);
/* A step whose gradient is [value, 2 value]. */
api_request share(int worker, int step, double value);

/* Sends a step on a connection of its own, and returns once the round holds that worker. */
api_wire *waiting(int worker, api_request request);
/* The optimizer's list of waiting workers is this JSON. */
void assert_waiting(const char *list);
