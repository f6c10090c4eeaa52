/* The four wire formats, written and read by hand. The readers insist on well-formed input. */
#pragma once

#include <cjson/cJSON.h>

#include "tests/api/harness/scratch.h"
#include "tests/api/harness/tensor.h"

#define MEDIA_JSON "application/json"
#define MEDIA_NPY "application/x-npy"
#define MEDIA_SAFETENSORS "application/x-safetensors"
#define MEDIA_RAW "application/octet-stream"

typedef struct {
    const char *type; /* NULL sends no Content-Type */
    const char *data; /* NULL is no body at all */
    size_t length;
} api_body;

typedef struct {
    const char *name;
    api_tensor tensor;
} api_named;

api_body labelled(api_body body, const char *type);
api_body first_bytes(api_body body, size_t length);
api_body bytes_after(api_body body, size_t offset);
/* Has the type of the first. */
api_body joined(api_body first, api_body second);

/* As printf, with every ' turned into " so that JSON reads well in C. */
#define json(...) json_body(text(__VA_ARGS__))
api_body json_body(const char *single_quoted);
/* {"dtype", "shape", "data"}, with flat data. */
const char *json_tensor(api_tensor tensor);

api_body raw(api_tensor tensor);
/* "dtype=f32&shape=2,3" */
const char *raw_query(api_tensor tensor);

typedef struct {
    int version; /* 0 means 1 */
    bool big_endian, fortran_order;
} api_npy_style;

api_body npy(api_tensor tensor);
api_body styled_npy(api_tensor tensor, api_npy_style style);
/* Takes the header as it is given, right or wrong. */
api_body npy_file(int version, const char *dictionary, api_body data);

/* SAFETENSORS({"a", a}, {"b", b}) */
#define SAFETENSORS(...) safetensors((const api_named[]){__VA_ARGS__, {0}})
api_body safetensors(const api_named *tensors);
/* metadata is an object of strings, or NULL. */
api_body safetensors_with(const api_named *tensors, const cJSON *metadata);
/* Takes the header as it is given, single-quoted, and does not pad it. */
api_body safetensors_file(const char *header, api_body data);

const cJSON *parse_json(api_body body);
/* Insists on nested data, as replies have it. */
api_tensor read_json_tensor(const cJSON *object);
api_tensor read_raw(api_body body, api_dtype dtype, const char *shape);
api_tensor read_npy(api_body body);
/* Ends with an entry that has no name. */
const api_named *read_safetensors(api_body body);
/* A string of a safetensors file's metadata, or NULL. */
const char *metadata_of(api_body body, const char *key);
const cJSON *safetensors_header(api_body body);
