/* Requests on a plain socket, for what libcurl will not do: stall, stop short, break the rules. */
#pragma once

#include "tests/api/harness/http.h"

typedef struct {
    int socket;
    const char *story; /* of the request under way */
    api_body unsent;   /* what is left of its body */
} api_wire;

/* To the current daemon's port. Its receive buffer is small, so a reply that is not read soon
 * holds the sender up. It closes at the end of the case, if not before. */
api_wire *wire_open(void);
void wire_close(api_wire *wire);

/* False if the daemon has closed the connection. */
bool wire_write(api_wire *wire, const char *bytes);
/* Sends a request's head and keeps its body, of which wire_send sends up to length more bytes. */
api_wire *wire_begin(api_wire *wire, const char *method, api_request request);
bool wire_send(api_wire *wire, size_t length);

/* Waits up to that long for the daemon to send something or to close. */
bool wire_stirs(api_wire *wire, int milliseconds);
/* The next reply, which may be a 100; or only its head, and later the body that goes with it. */
api_reply wire_reply(api_wire *wire);
api_reply wire_reply_head(api_wire *wire);
api_reply wire_reply_body(api_wire *wire, api_reply head);

/* Sends the rest of the body, all of which the daemon must take, and reads the reply. */
api_reply wire_finish(api_wire *wire);

/* Each opens a connection, and takes the arguments of GET and its like after the method.
 * HEAD_ONLY sends none of the body, and UNANSWERED all of it. STALLED waits until the daemon has
 * admitted the request, and then sends half. */
#define HEAD_ONLY(method, ...) wire_begin(wire_open(), method, (api_request){__VA_ARGS__})
#define UNANSWERED(method, ...) wire_unanswered(method, (api_request){__VA_ARGS__})
#define STALLED(method, ...) wire_stalled(method, (api_request){__VA_ARGS__})
api_wire *wire_unanswered(const char *method, api_request request);
api_wire *wire_stalled(const char *method, api_request request);
