/* A request's body, taken in as it arrives. Binary tensors go straight to blocks charged to the
 * client; JSON is gathered, charged to the host's budget, and parsed at the end. None of this
 * needs the client's turn, so a slow sender holds up nobody. */
#pragma once

#include "proto_json/decoder.h"
#include "proto_json/json_tensor.h"
#include "proto_json/triangles.h"
#include "server/core/transfer.h"
#include "server/engine/store.h"
#include "server/http/staged.h"
#include "server/http/uri.h"

typedef struct {
    nd_heap *heap;
    const nd_limits *limits;
    uint64_t structure; /* in place of the limits' own */
    nd_placement placement;
    uint64_t hosted_bytes;  /* tensors that fit in so many together are hosted instead */
    uint64_t length;        /* from the headers, or ND_UNKNOWN_LENGTH */
    nd_format declared;     /* by Content-Type */
    const nd_uri *uri;      /* for dtype and shape */
    uint64_t header_length; /* of an INFERENCE body */
    bool plain;             /* just bytes, with no format at all */
    /* If the plain bytes are packed: what they are a range of, and where that starts. */
    nd_triangles triangles;
    uint64_t offset;
} nd_body_options;

/* Start it at {0}; a body that is never opened ignores what it is fed. */
typedef struct {
    nd_body_options options;
    bool has_dtype, has_shape;
    nd_spec described; /* by the query */
    uint64_t received;
    nd_charge host;
    nd_writer writer;
    nd_staged_data staged; /* set before it is opened, if its data lies in a staging area */
    bool declared;         /* its decoder has listed the tensors */

    /* NONE until the first bytes have decided it, and for good if there are none. */
    nd_format format;
    unsigned char head[ND_SNIFF_BYTES];

    /* JSON. */
    nd_text text;
    nd_json json;

    /* The binary formats. Those for one tensor give no name. Callers may take the operands. */
    nd_decoder *decoder;
    nd_operands tensors;
    const cJSON *metadata; /* the decoder's, or NULL */

    /* A plain body: its bytes, unpacked and end to end. The last block may have room to spare. */
    nd_holdings pieces;
    uint64_t plain_bytes, piece_room;
} nd_body;

/* Roughly what the decoder, the body and the work each keep about a received tensor. */
#define ND_TENSOR_RECORD_BYTES 512

/* Whether a key of the query is one of those that describe the body. */
bool nd_body_reads_key(const char *key);

/* Refuses whatever the headers already rule out. */
nd_status nd_body_open(nd_body *body, const nd_body_options *options);
nd_status nd_body_feed(nd_body *body, const void *bytes, size_t length);
nd_status nd_body_finish(nd_body *body);
/* Leaves it at {0}. */
void nd_body_close(nd_body *body);

/* Refuses a packing that only replies can have. */
nd_status nd_check_received_packing(nd_matrix_packing packing);
/* Fails with too_large if the operator allows fewer dimensions. */
nd_status nd_check_rank(const nd_shape *shape, const nd_limits *limits);

/* Whether a finished body is one nameless tensor, rather than a JSON call or named tensors. */
bool nd_body_is_one_tensor(const nd_body *body);
/* Takes the only tensor of a finished body in any format. A bare list gets the query's dtype, or
 * f64; if it adapts, f64 for now and its dtype later. */
nd_status nd_body_take_only(nd_body *body, bool adapts, nd_operand *out);
/* These take a member of a JSON body, and tensors[index] of a binary one. */
nd_status nd_body_take_json(nd_body *body, const cJSON *node, bool adapts, nd_operand *out);
void nd_body_take_binary(nd_body *body, size_t index, nd_operand *out);
/* Takes a tensor that the caller has found and described in the body's JSON. */
nd_status nd_body_take_values(nd_body *body, const nd_json_tensor *tensor, nd_operand *out);
