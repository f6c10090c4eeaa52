/* The header of a safetensors file: a 64-bit length, then a JSON object of tensors. */
#pragma once

#include "proto_json/json.h"

#define ND_SAFETENSORS_LENGTH_BYTES 8

/* The names and the metadata point into json. */
typedef struct {
    nd_json json;
    nd_wire_tensor *tensors; /* in the order of their bytes, which have no gap between them */
    size_t count;
    const cJSON *metadata; /* or NULL */
} nd_safetensors_header;

/* Takes over *text. The caller ends *out with nd_safetensors_free, after a failure too. */
nd_status nd_safetensors_read_header(nd_text *text, nd_wire_limits limits,
                                     nd_safetensors_header *out);
void nd_safetensors_free(nd_safetensors_header *header);

/* Appends all that comes before the data, which is to follow in the order given. */
nd_status nd_safetensors_write_header(nd_text *out, const nd_encoder_tensor *const *tensors,
                                      size_t count, const char *const *metadata);
