/* Follows a request from its first line to its end, to count it and, if asked, to log it. */
#pragma once

#include <microhttpd.h>

#include "server/core/usage.h"

/* The text in it is percent-encoded, and holds no space, quote or control character. */
typedef struct {
    nd_usage *usage;
    bool logs;
    double started_at;
    char method[16], path[512]; /* the path only if it logs */
    uint64_t received, sent;    /* bytes of body */
    nd_use pending;             /* those of them that usage has yet to get */
    unsigned status;
    bool counted;
} nd_trace;

/* target is as it was sent. Its query is not kept, in case a caller has put a token there. */
void nd_trace_begin(nd_trace *trace, nd_usage *usage, bool logs, const char *target);
void nd_trace_set_method(nd_trace *trace, const char *method);
/* Counts bytes of body as they pass, so that a long transfer shows while it lasts. client may be
 * empty. */
void nd_trace_add_bytes(nd_trace *trace, const char *client, uint64_t received, uint64_t sent);
/* Counts the request. Call it once, and if possible before the reply leaves, so that the caller's
 * next scrape shows it. */
void nd_trace_count(nd_trace *trace, const char *client, nd_request_kind kind);
/* Passes the pending bytes on to usage, as the end of a streamed reply must. */
void nd_trace_flush(nd_trace *trace, const char *client);
/* Writes the request's line of the log, if requests are logged. whole says whether all of a reply
 * has left. */
void nd_trace_log(const nd_trace *trace, const char *client, struct MHD_Connection *connection,
                  bool whole);
