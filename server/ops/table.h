/* The table of all ops. */
#pragma once

#include "server/engine/op.h"

nd_status nd_op_find(const char *name, const nd_op **out);
/* Has print append something for each op, with commas between. */
void nd_ops_print_each(void (*print)(const nd_op *op, const char *family, nd_text *out),
                       nd_text *out);
/* Appends the whole table as a JSON list. */
void nd_ops_describe(nd_text *out);
/* Once, before the first call: takes the costs that would otherwise fall on it. */
nd_status nd_ops_prepare(nd_device *device);
