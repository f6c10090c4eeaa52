#pragma once

#include "clients/c/error.h"
#include "clients/c/spec.h"

#define ND_HUGE_PAGE_BYTES (2 * ND_MIB)

/* Every tensor from the caller passes here first: its dtype, its shape and that it has data. */
numd_status nd_tensor_check(const numd_tensor *tensor);
