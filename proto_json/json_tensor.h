/* Tensors in a parsed document: a bare list or number, {"dtype", "shape", "data"}, or
 * {"buffer": NAME}. */
#pragma once

#include "proto_json/json.h"

/* Borrows from the document. */
typedef struct {
    const char *buffer; /* if not NULL, the tensor is this buffer and the rest is unset */
    nd_spec spec;
    bool typed; /* the document gave the dtype */
    const cJSON *data;
    size_t unsigned_size; /* as in nd_wire_tensor; the values must fit that type too */
} nd_json_tensor;

/* Checks all but the values: ragged lists, unknown keys, and data that does not fill its shape.
 * dtype is for a tensor that states none. "dtype", "shape" and "bytes" beside "buffer" are
 * ignored, so that a stored output can be passed on as it came. */
nd_status nd_json_tensor_describe(const cJSON *node, nd_dtype dtype, nd_json_tensor *out);
/* The same checks, for a tensor whose spec and data were found some other way. */
nd_status nd_json_tensor_check_data(const nd_json_tensor *tensor);

/* Converts the values and hands them to write in order, some kilobytes at a time. A value that the
 * dtype cannot hold (see nd_store_real) is bad_argument, with its position. */
nd_status nd_json_tensor_read(const nd_json_tensor *tensor,
                              nd_status (*write)(void *context, const void *bytes, size_t length),
                              void *context);
