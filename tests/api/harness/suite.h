/* Runs a program's cases against one shared daemon, each case as clients of its own. When a case
 * ends, its optimizers, buffers and jobs are deleted, and it fails unless memory_used then falls to
 * zero. */
#pragma once

#include "tests/api/harness/scratch.h"
#include "tests/support/daemon.h"

typedef struct {
    const char *name;
    void (*run)(void);
} api_case;

#define CASE(function)                                                                             \
    {                                                                                              \
        .name = #function, .run = (function)                                                       \
    }

/* The exit status for main. flags is NULL or WORDS(...); the daemon must exit cleanly too. */
#define run_cases(cases, flags) run_suite(cases, ND_COUNT(cases), flags)
int run_suite(const api_case *cases, size_t count, const char *const *flags);

/* For a daemon whose device plays no part, as it starts sooner. */
#define ON_CPU "--backend", "cpu"

/* Starts another daemon with these flags, which gets the rest of the case's requests. */
#define use_daemon(...) use_daemon_with(WORDS(__VA_ARGS__))
void use_daemon_with(const char *const *flags);
test_daemon *current_daemon(void);

/* Makes later requests come from this case's client of that role. A case starts as "main". */
void act_as(const char *role);
const char *current_client(void);

/* Has the end of the case delete a job of the current client. */
void remember_job(const char *id);

/* Skips the case if the run is to leave out large ones. */
void this_case_is_large(void);
