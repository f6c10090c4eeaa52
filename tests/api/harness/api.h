/* Everything that a black-box test of the daemon needs. The harness shares no wire code with the
 * daemon, so the two cannot agree on a mistake.
 *
 *     static void a_buffer_comes_back(void)
 *     {
 *         const api_tensor x = TENSOR(F32, "2", 1.5, -2);
 *         assert_status(PUT("/v1/buffers/x", npy(x)), 201);
 *         assert_same(tensor_of(GET("/v1/buffers/x")), x);
 *     }
 *
 * A case frees nothing and checks no harness call: whatever goes wrong fails the case. */
#pragma once

#include "tests/api/harness/calls.h"
#include "tests/api/harness/formats.h"
#include "tests/api/harness/guest.h"
#include "tests/api/harness/http.h"
#include "tests/api/harness/matrices.h"
#include "tests/api/harness/optimizers.h"
#include "tests/api/harness/reply.h"
#include "tests/api/harness/scratch.h"
#include "tests/api/harness/suite.h"
#include "tests/api/harness/tensor.h"
#include "tests/api/harness/wire.h"
#include "tests/support/check.h"
#include "tests/support/environment.h"
