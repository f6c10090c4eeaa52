/* What the daemon's replies say: their headers, their errors and their JSON. */
#pragma once

#include "clients/c/error.h"
#include "proto_json/json.h"

#define ND_MAX_JSON_REPLY (256 * ND_MIB)

/* The headers that the library acts on. Those that are absent are empty. */
typedef struct {
    long status;
    uint64_t length;   /* of the body; 0 if it is not given */
    char instance[96]; /* every reply of numd's has one */
    char etag[128];
    char dtype[16];
    char shape[sizeof(nd_shape_text)];
    bool is_staged; /* its tensors lie in the request's staging area, from staged_at on */
    uint64_t staged_at;
} nd_reply_head;

/* Takes in one line of a reply's head. A status line starts it afresh. */
void nd_reply_head_add(nd_reply_head *head, const char *line, size_t length);
/* The whole tensor that a raw reply is, or is a range of. */
numd_status nd_reply_head_spec(const nd_reply_head *head, nd_spec *out);

/* Both take over *body. */
numd_status nd_reply_parse(nd_text *body, nd_json *out);
/* Records an error reply and returns its status. */
numd_status nd_reply_refusal(const nd_reply_head *head, nd_text *body, const char *url);

/* object's string of that key, or NULL. */
const char *nd_reply_string(const cJSON *object, const char *key);
/* object's whole number of that key, which it must have. */
numd_status nd_reply_integer(const cJSON *object, const char *key, int64_t *out);
/* A buffer's info, as a tensor without data. */
numd_status nd_reply_buffer(const cJSON *info, numd_tensor *out);
