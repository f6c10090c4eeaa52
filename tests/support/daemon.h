/* Runs the real numd binary for a test or a benchmark, on a free loopback port. */
#pragma once

#include <sys/types.h>

#include "common/status.h"

typedef struct {
    pid_t pid;
    int port;      /* 0 on a Unix socket */
    char url[160]; /* as in its ready line, such as http://127.0.0.1:40123 */
} test_daemon;

/* Starts it on test_backend() and waits for its ready line. flags ends with NULL, may be NULL, and
 * overrides those defaults. The daemon dies with the calling thread. NUMD_TEST_WRAPPER, if set, is
 * a command to run it under, split at spaces. */
nd_status test_daemon_start(test_daemon *daemon, const char *const *flags);

/* Sends SIGTERM, and fails unless it exits with 0: that is how a sanitizer's findings surface. */
nd_status test_daemon_stop(test_daemon *daemon);

/* A line of its /proc status, such as "VmRSS" or "VmHWM", in bytes. */
uint64_t test_daemon_memory(const test_daemon *daemon, const char *field);
