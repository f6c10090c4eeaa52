/* Reads binary bodies as they arrive, in pieces of any size. Only a header is ever held; the
 * tensors' bytes pass through to a sink, little-endian and in the dtype that was declared. */
#pragma once

#include "proto_json/format.h"

struct cJSON;

/* A failure from either function ends the decoding and is passed up unchanged. */
typedef struct {
    void *context;
    /* Once, before any data: all the body's tensors, in the order in which their bytes follow.
     * metadata is a safetensors file's object of strings, an inference request's JSON, or NULL.
     * Both last as long as the decoder. */
    nd_status (*declare)(void *context, const nd_wire_tensor *tensors, size_t count,
                         const struct cJSON *metadata);
    /* The next little-endian bytes of tensors[index]: never none, never past its end, and neither
     * aligned nor whole elements. */
    nd_status (*write)(void *context, size_t index, const void *bytes, size_t length);
} nd_tensor_sink;

#define ND_UNKNOWN_LENGTH UINT64_MAX

typedef struct {
    nd_format format;       /* any but JSON */
    nd_spec raw_spec;       /* what a RAW body holds */
    uint64_t header_length; /* of an INFERENCE body; above 0, and within the caller's limits */
    /* The whole body's, or ND_UNKNOWN_LENGTH. A header that disagrees with it is refused before
     * anything is declared. */
    uint64_t length;
    nd_wire_limits limits;
    nd_tensor_sink sink;
} nd_decoder_options;

typedef struct nd_decoder nd_decoder;

/* A RAW body is declared here and now. On failure *out is NULL. */
nd_status nd_decoder_open(const nd_decoder_options *options, nd_decoder **out);
/* After a failure the decoder can only be closed. */
nd_status nd_decoder_feed(nd_decoder *decoder, const void *bytes, size_t length);
/* The body has ended: bad_request if that is too soon. */
nd_status nd_decoder_finish(nd_decoder *decoder);
/* Accepts NULL. */
void nd_decoder_close(nd_decoder *decoder);
