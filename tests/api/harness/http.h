/* Requests through libcurl, to the current daemon as the current client. */
#pragma once

#include "tests/api/harness/reply.h"

typedef struct {
    const char *path; /* with its query; sent as it is written */
    api_body body;
    const char *accept;
    const char *headers[3]; /* whole lines */
    bool anonymous;         /* sends no X-Numd-Client of its own */
    bool chunked;
} api_request;

/* The arguments fill an api_request: PUT("/v1/buffers/x", npy(x), .chunked = true). */
#define GET(...) http_send("GET", (api_request){__VA_ARGS__})
#define HEAD(...) http_send("HEAD", (api_request){__VA_ARGS__})
#define PUT(...) http_send("PUT", (api_request){__VA_ARGS__})
#define POST(...) http_send("POST", (api_request){__VA_ARGS__})
#define PATCH(...) http_send("PATCH", (api_request){__VA_ARGS__})
#define DELETE(...) http_send("DELETE", (api_request){__VA_ARGS__})

/* Fails the case unless a whole reply comes, with an X-Numd-Instance. */
api_reply http_send(const char *method, api_request request);
/* Closes the connections that are kept alive between requests. */
void http_disconnect(void);

void add_header(api_request *request, const char *line);
const char *percent_encoded(const char *name);

/* For the transports: the header lines that a request calls for, and the request in brief. */
const char *const *request_headers(api_request request);
const char *request_story(const char *method, api_request request);
