#pragma once

#include <curl/curl.h>
#include <stdatomic.h>

#include "clients/c/area.h"
#include "clients/c/error.h"
#include "proto_json/json.h"

#define ND_MAX_CONNECTIONS 64
#define ND_REPLY_SIZES 251

/* See reply_sizes.h. */
typedef struct {
    uint64_t call, bytes;
} nd_reply_size;

struct numd_client {
    nd_text url;         /* as it was given, for messages */
    nd_text base;        /* what paths are appended to */
    const char *socket;  /* a Unix socket's path, inside url; or NULL */
    bool local;          /* no proxy can lead to it */
    nd_text name_header; /* whole header lines, or empty */
    nd_text token_header;
    nd_text ca_file; /* or empty, for the system's authorities */

    /* Each connection has a thread of its own during a striped transfer, and the caller's thread
     * has connection 0. A handle is made on first use, and keeps its connection open between
     * requests. */
    int connections;
    CURL *handles[ND_MAX_CONNECTIONS];

    /* See staging.h. An area belongs to the thread of its connection. */
    bool may_stage;
    _Atomic uint64_t largest_area; /* 0 unless the daemon is known to be near */
    double next_probe, next_sweep;
    nd_area areas[ND_MAX_CONNECTIONS];

    nd_reply_size reply_sizes[ND_REPLY_SIZES];
    nd_json ops; /* the daemon's table, once a call has needed it */

    numd_progress progress;
    void *progress_context;
};
