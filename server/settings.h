/* Start-up settings, from flags and from NUMD_* variables. Flags win. */
#pragma once

#include <stdio.h>

#include "common/text.h"
#include "server/core/limits.h"

typedef struct {
    const char *listen; /* strings are borrowed from the arguments or the environment */
    const char *backend;
    const char *map_socket;                  /* or NULL */
    const char *state_dir;                   /* "none", or NULL for the default */
    const char *config, *tls_cert, *tls_key; /* or NULL */
    uint64_t device, snapshot_interval;
    bool insecure, log_requests, help, version;
    nd_limits limits; /* incomplete until nd_limits_fit */
} nd_settings;

nd_status nd_settings_read(int argc, char **argv, nd_settings *out);
void nd_settings_print_help(FILE *file);
/* Adds each limit that has a flag to an open JSON object, under the flag's name. */
void nd_settings_print_limits(const nd_limits *limits, nd_text *out);
