/* Whole bodies in and out of the streaming interfaces. */
#pragma once

#include "proto_json/decoder.h"
#include "proto_json/encoder.h"
#include "proto_json/json_tensor.h"
#include "tests/support/check.h"

/* What a body held. Start it at {0}; each use frees what it held before. */
typedef struct {
    bool declared;
    size_t count;
    nd_wire_tensor *tensors; /* with names of their own */
    nd_text data;            /* of all the tensors, in order */
    nd_text metadata;        /* "key=value;" for each */
    size_t current;
    uint64_t current_end; /* in data */
} received;

void received_free(received *got);
void assert_spec(const nd_spec *spec, nd_dtype dtype, const char *shape);
void assert_bytes(const nd_text *text, const void *wanted, size_t length);

/* Feeds body in pieces, holding the decoder to all that it promises a sink. Sets options.sink. */
nd_status decode_with(nd_decoder_options options, const nd_text *body, size_t piece, received *got);
/* With the default limits and a known length. */
nd_status decode(nd_format format, const nd_text *body, size_t piece, received *got);

nd_status parse_bytes(const void *bytes, size_t length, nd_wire_limits limits, nd_json *out);
/* Parses, describes and reads one tensor, which is f64 unless it says otherwise. */
nd_status decode_json(const char *text, size_t length, received *got);

/* Its handles are pointers to the tensors' bytes. */
nd_encoder *open_encoder(void);
/* Reads the body in pieces, checks it against the bounds and the measure, and closes encoder. */
nd_text drain(nd_encoder *encoder, size_t piece);
nd_text encode(nd_format format, const nd_encoder_tensor *tensor, size_t piece);
