#pragma once

#include "common/base.h"

/* libmicrohttpd reads a body in pieces of half this, and clears all of it after each request: less
 * slows uploads, and more slows small calls. It also bounds the headers. */
#define ND_CONNECTION_MEMORY (256 * ND_KIB)

/* The limits that an operator can set come first. server/settings.c says what each one means. */
typedef struct {
    uint64_t memory, host_memory;
    uint64_t disk_quota; /* 0 leaves it to the runs, which know the disk */
    uint64_t max_body, max_json, max_structure, max_nesting, max_dimensions;
    uint64_t max_host_call;
    uint64_t max_buffers, max_jobs, job_ttl;
    uint64_t max_clients, max_connections, max_client_connections;
    uint64_t header_timeout, min_rate, rate_window;
    uint64_t owner_timeout, owner_ttl;

    /* These follow from the process's own limits: see server/fit.h. */
    uint64_t kept_connections;  /* that stay open between requests */
    uint64_t busy_connections;  /* past so many, a client with several requests gets no more */
    uint64_t spare_connections; /* beyond max_connections, for those not yet admitted */
    uint64_t dying_connections; /* that have been cut, and whose threads have yet to end */
    uint64_t open_saves, map_connections, slab_descriptors;
} nd_limits;
