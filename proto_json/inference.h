/* The inputs of a request in the Open Inference Protocol. The request is a JSON object. With the
 * binary extension, the bytes of the inputs that have no "data" follow it, in order. */
#pragma once

#include "proto_json/json_tensor.h"

/* "FP32" and the like. */
const char *nd_inference_type_name(nd_dtype dtype);

/* The first item of the list under key, or NULL if that is absent or empty. Each is an object whose
 * "name" is a string. */
nd_status nd_inference_list(const cJSON *request, const char *key, const cJSON **first);
/* The "parameters" of a request, an input or an output; NULL if it has none. */
nd_status nd_inference_parameters(const cJSON *object, const cJSON **out);
/* The parameters that MLServer's codecs put on a request, an input or an output. They say which
 * Python type a tensor came from, which changes none of its values, so they are passed over. */
#define ND_MLSERVER_PARAMETERS "content_type", "headers"
/* Refuses an object that has any other key than these, which end with NULL. Accepts NULL. */
nd_status nd_inference_check_keys(const cJSON *object, const char *const *keys, const char *what);

/* For an item of "inputs". out->data is NULL if its bytes follow the JSON. */
nd_status nd_inference_read_input(const cJSON *input, nd_json_tensor *out);

typedef struct {
    nd_json json;
    nd_wire_tensor *tensors; /* the inputs whose bytes follow; their names point into json */
    size_t count;
} nd_inference_header;

/* Takes over *text. The caller ends *out with nd_inference_free, after a failure too. */
nd_status nd_inference_read_header(nd_text *text, nd_wire_limits limits, nd_inference_header *out);
void nd_inference_free(nd_inference_header *header);
