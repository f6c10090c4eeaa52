#include "tests/api/harness/suite.h"

#include <errno.h>
#include <stdio.h>

#include "tests/api/harness/calls.h"
#include "tests/api/harness/optimizers.h"
#include "tests/support/check.h"
#include "tests/support/environment.h"

typedef struct {
    test_daemon daemon, *previous;
} extra_daemon;

typedef struct {
    const char *client, *id;
} held_job;

static test_daemon shared_daemon, *daemon_in_use = &shared_daemon;
static const char *client_in_use;
static int case_number;

test_daemon *current_daemon(void)
{
    return daemon_in_use;
}

const char *current_client(void)
{
    return client_in_use;
}

static void stop_extra_daemon(void *argument)
{
    extra_daemon *extra = argument;
    daemon_in_use = extra->previous;
    if (extra->daemon.pid) assert_ok(test_daemon_stop(&extra->daemon));
}

void use_daemon_with(const char *const *flags)
{
    extra_daemon *extra = scratch(sizeof *extra);
    assert_ok(test_daemon_start(&extra->daemon, flags));
    extra->previous = daemon_in_use;
    daemon_in_use = &extra->daemon;
    at_case_end(stop_extra_daemon, extra);
}

static void delete_job(void *argument)
{
    const held_job *job = argument;
    client_in_use = job->client;
    DELETE(job_path(job->id));
}

void remember_job(const char *id)
{
    const held_job job = {client_in_use, id};
    if (daemon_in_use == &shared_daemon) at_case_end(delete_job, scratch_copy(&job, sizeof job));
}

static void empty_client(void *client)
{
    client_in_use = client;
    for (const char *const *name = optimizer_names(); *name; name++)
        DELETE(optimizer_path(*name));
    const api_reply listing = assert_status(GET("/v1/buffers"), 200);
    for (const cJSON *info = json_at(listing, "buffers")->child; info; info = info->next)
        DELETE(buffer_path(cJSON_GetStringValue(cJSON_GetObjectItem(info, "name"))));
    eventually(memory_used() == 0);
}

void act_as(const char *role)
{
    static char roles_taken[256];
    static int roles_case;
    if (roles_case != case_number) roles_taken[0] = '\0';
    roles_case = case_number;

    char *client = text("case%d-%s", case_number, role);
    client_in_use = client;
    const char *mark = text("<%s>", role);
    if (daemon_in_use != &shared_daemon || strstr(roles_taken, mark)) return;
    const size_t used = strlen(roles_taken);
    snprintf(roles_taken + used, sizeof roles_taken - used, "%s", mark);
    at_case_end(empty_client, client);
}

void this_case_is_large(void)
{
    if (test_small()) skip();
}

static int tidy_up(void **state)
{
    (void)state;
    run_chores();
    return 0;
}

static void run_case(void **state)
{
    case_number++;
    set_context("no request");
    act_as("main");
    ((const api_case *)*state)->run();
}

int run_suite(const api_case *cases, size_t count, const char *const *flags)
{
    nd_status st = test_daemon_start(&shared_daemon, flags);
    struct CMUnitTest *tests = calloc(count, sizeof *tests);
    int failures = 1;
    if (tests && !st.code) {
        /* Tidying before a case as well finishes the chores that a failed one left undone. */
        for (size_t i = 0; i < count; i++)
            tests[i] =
                (struct CMUnitTest){cases[i].name, run_case, tidy_up, tidy_up, (void *)&cases[i]};
        failures =
            _cmocka_run_group_tests(program_invocation_short_name, tests, count, NULL, tidy_up);
        http_disconnect();
        st = test_daemon_stop(&shared_daemon);
    }
    free(tests);
    if (st.code) fprintf(stderr, "%s\n", st.message);
    return failures || st.code ? EXIT_FAILURE : EXIT_SUCCESS;
}
