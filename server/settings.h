/* Start-up settings, from flags and from NUMD_* variables. Flags win. */
#pragma once

#include <stdio.h>

#include "common/status.h"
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
