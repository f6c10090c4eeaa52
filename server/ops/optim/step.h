/* One step of an optimizer, in the client's turn. It takes effect whole or not at all. */
#pragma once

#include "server/ops/optim/optimizer.h"
#include "server/ops/optim/step_arguments.h"

/* *applied is false for a repeat of the last step. Either way optimizer->last is the outcome. */
nd_status nd_step(nd_client *client, nd_optimizer *optimizer, const nd_step_arguments *arguments,
                  bool *applied);
