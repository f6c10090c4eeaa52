/* Matrix Market files, as dense f64 matrices. */
#pragma once

#include "clients/cli/files/files.h"
#include "clients/cli/files/lines.h"

/* Whether text opens with the format's banner. */
bool nd_market_recognize(nd_span text);

/* The caller ends *out with numd_tensor_free, whatever the outcome. */
nd_status nd_market_read(nd_span text, const nd_read_options *options, numd_tensor *out);
