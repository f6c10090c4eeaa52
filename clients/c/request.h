/* One HTTP exchange on one of a client's connections. */
#pragma once

#include <stdatomic.h>

#include "clients/c/client.h"
#include "clients/c/reply.h"
#include "proto_json/encoder.h"

/* A transfer's progress, which all of its requests add to. */
typedef struct {
    uint64_t total; /* only connection 0 uses it */
    bool inbound;   /* it counts the replies' bytes, not the requests' */
    bool is_manual; /* it counts neither, and its owner adds to done */
    _Atomic uint64_t done;
    atomic_bool cancelled;
} nd_meter;

/* Takes the body of a successful reply. */
typedef struct {
    void *context;
    /* Once, before any write, even if the body is empty. May be NULL. */
    numd_status (*begin)(void *context, const nd_reply_head *head);
    numd_status (*write)(void *context, const void *bytes, size_t length);
    /* For a staged reply, once its body has been written: gives the memory that its next tensor is
     * to fill, or NULL after the last. */
    void *(*next_place)(void *context, uint64_t *length);
} nd_receiver;

typedef struct {
    int connection; /* its index among the client's */
    const char *method;
    nd_text target; /* path and query, escaped; sending frees it */
    nd_format content_type, accept;
    const char *headers[2];         /* further lines, or NULL */
    const char *staging_headers[2]; /* the same, for staging.c */
    uint64_t reply_bytes;           /* that a staging area should have room for */

    /* The body is length bytes of body or of encoder; with neither there is none. */
    const void *body;
    nd_encoder *encoder;
    uint64_t length;
    bool from_file; /* the encoder's failures are NUMD_FILE */

    /* When a kept connection dies before any reply, libcurl sends the request again, though the
     * first may have taken effect. This forbids that, where a repeat would do harm or be refused.
     */
    bool once;
    long patience; /* the seconds that the whole exchange may take, or 0 for no limit */

    nd_meter *meter;      /* or NULL */
    nd_receiver receiver; /* or, if it has no write: */
    nd_json *json;        /* gets the parsed reply, for the caller to free; NULL drops it */
    nd_reply_head *head;  /* gets the reply's, or NULL */
} nd_request;

/* A request for /v1/buffers/NAME. */
nd_request nd_buffer_request(const char *method, const char *name);
/* Appends text to a target, percent-encoded. */
void nd_target_escape(nd_text *target, const char *text);
/* Appends ?KEY=VALUE or &KEY=VALUE, with a mark before each that is not encoded. */
void nd_target_query(nd_text *target, const char *key_mark, const char *key, const char *value_mark,
                     const char *value);

/* An error reply is NUMD_REFUSED. Requests on different connections may be sent at once. */
numd_status nd_request_send(numd_client *client, nd_request *request);
/* Gets path. The caller frees *out whatever the outcome. */
numd_status nd_request_json(numd_client *client, const char *path, nd_json *out);

/* Tells the progress callback, if there is one, how far a transfer is. The callback may cancel the
 * meter. Only the caller's thread may report. */
void nd_meter_report(const numd_client *client, nd_meter *meter);
/* Reports a request's meter if this is the caller's thread, and fails if it has been cancelled. */
numd_status nd_meter_check(const numd_client *client, const nd_request *request);
/* Tells the progress callback that a transfer is whole. */
void nd_meter_finish(const numd_client *client, const nd_meter *meter);
/* Does the same, but fails if the transfer was cancelled too late for any request to notice. */
numd_status nd_meter_conclude(const numd_client *client, const nd_meter *meter);
