/* A reply as a route builds it: headers, and either JSON text or content that holds tensors. */
#pragma once

#include <microhttpd.h>

#include "proto_json/encoder.h"
#include "server/core/areas.h"
#include "server/engine/operand.h"
#include "server/snapshots/capture.h"

typedef struct nd_content nd_content;

/* What a long reply is charged until it has left. */
typedef struct {
    nd_client *client; /* held; NULL if there is no charge */
    uint64_t bytes;
} nd_charged_reply;

/* Start it at {0}, which is an empty 200. */
typedef struct {
    unsigned status;
    nd_text headers; /* name, NUL, value, NUL, ... */
    nd_text json;
    const char *media_type; /* of that text, if it is not JSON after all */
    nd_text error_members;  /* for details that are more than a number */
    nd_content *content;
    nd_charged_reply charge;
    bool flat_error;  /* a failure is {"error": message}, as the Open Inference Protocol has it */
    bool took_effect; /* so no trouble with the reply may be sent as the request's failure */
} nd_reply;

void nd_reply_header(nd_reply *reply, const char *name, const char *format, ...) ND_PRINTF(3);
/* Adds the ETag. A buffer has one tag in all formats, so caches are told to keep those apart. */
void nd_reply_tag(nd_reply *reply, nd_tag tag);

/* Starts content in place of text. The encoder is the reply's, and so is a hold on client. */
nd_status nd_reply_content(nd_reply *reply, nd_client *client, nd_format format, nd_encoder **out);
/* Holds the tensor as it is now, for as long as the content is being sent, and describes it for
 * the encoder. Borrows name. */
nd_status nd_reply_hold(nd_reply *reply, const char *name, const nd_tensor *tensor,
                        nd_encoder_tensor *out);
/* Holds the tensor, and adds `"name": tensor` to the JSON object that the content has open. */
nd_status nd_reply_member(nd_reply *reply, const char *name, const nd_tensor *tensor);
/* These start the content and hold the tensor, for a reply that is one tensor or a range of its
 * bytes, which are counted after packing. */
nd_status nd_reply_tensor(nd_reply *reply, nd_client *client, nd_format format, const char *name,
                          const nd_tensor *tensor);
nd_status nd_reply_bytes(nd_reply *reply, nd_client *client, const nd_tensor *tensor,
                         nd_matrix_packing packing, uint64_t offset, uint64_t length);

/* Makes the reply a safetensors file of the named tensors. metadata is key, value, ..., NULL; or
 * NULL. */
nd_status nd_reply_safetensors(nd_reply *reply, nd_client *client, const nd_operands *tensors,
                               const char *const *metadata);

/* The same for tensors of a capture, which the reply holds. */
nd_status nd_reply_capture(nd_reply *reply, nd_client *client, nd_capture *capture,
                           const nd_encoder_tensor *tensors, size_t count,
                           const char *const *metadata);

/* Checks that a tensor can be sent, which work must know before it changes anything.
 * Call it for each tensor, with *planned 0 at first. JSON is judged by its longest length. */
nd_status nd_reply_validate(nd_format format, const nd_spec *spec, uint64_t max_json,
                            uint64_t *planned);

/* Measures the content so far, which is JSON. Fails if it is longer than its limit. */
nd_status nd_reply_measure_json(nd_reply *reply, uint64_t max_json, uint64_t *length);

/* Adds the members "dtype" and "shape" to an open object. */
void nd_print_spec(nd_text *out, const nd_spec *spec);

/* Charges the memory of a long reply, once that is built, to the client's share of the host. Only
 * the reply to a read is ever refused, and only while another long one has yet to leave. */
nd_status nd_reply_charge(nd_reply *reply, nd_client *client, bool is_read);

/* Replaces the reply's text and status with those of the error. */
void nd_reply_error(nd_reply *reply, const nd_status *error);

/* Takes over the request's staging area, or NULL. The content's tensors go there if they fit. */
void nd_reply_take_area(nd_reply *reply, nd_area *area);

/* A meter is told the length of a short body at once, and of a long one piece by piece, each before
 * it leaves. `ends` is set for the piece that ends a long one, which may be empty. */
typedef struct {
    void (*add)(void *context, uint64_t bytes, bool ends);
    void *context;
} nd_meter;

/* Makes the response: the reply, or if outcome is a failure, the error with the reply's headers.
 * Leaves reply freed. NULL if the host is out of memory. */
struct MHD_Response *nd_reply_finish(nd_reply *reply, nd_status outcome, uint64_t max_json,
                                     nd_meter sent, unsigned *http_status);
void nd_reply_free(nd_reply *reply);
