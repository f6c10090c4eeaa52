#pragma once

#include <stdint.h>

/* Every limit that an operator can set. server/settings.c says what each one means. */
typedef struct {
    uint64_t memory, host_memory;
    uint64_t max_body, max_json, max_structure, max_nesting, max_dimensions;
    uint64_t max_buffers, max_jobs, job_ttl;
    uint64_t max_clients, max_connections, max_client_connections;
    uint64_t header_timeout, min_rate, rate_window;
} nd_limits;
