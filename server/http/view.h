/* {"buffer": NAME, "offset": BYTES, "dtype": ..., "shape": [...]}: a tensor that lies within a
 * buffer's bytes. Many gradients can then be uploaded together, in pieces of any size. */
#pragma once

#include "proto_json/json.h"
#include "server/engine/operand.h"

bool nd_is_view(const cJSON *node);
/* Whether the view fits its buffer is found out when the operand is resolved. */
nd_status nd_view_read(const cJSON *node, nd_operand *out);
