/* The daemon as a service: health, /v1/info, routing, instances, and how it stops. */
#include <signal.h>

#include "tests/api/harness/api.h"

static void health_and_readiness_answer(void)
{
    for (const char *const *path = WORDS("/healthz", "/readyz"); *path; path++) {
        assert_status(GET(*path, .anonymous = true), 200);
        assert_status(HEAD(*path, .anonymous = true), 200);
    }
}

static void info_describes_the_daemon_and_the_caller(void)
{
    const api_reply info = GET("/v1/info");
    assert_json(info, "{'version': '%s', 'backend': 'cpu', 'client': '%s', 'memory_used': 0}",
                ND_VERSION, current_client());
    assert_string_not_equal(string_at(info, "device"), "");
    assert_true(number_at(info, "memory_limit") > 0);
    assert_true(number_at(info, "limits.host_memory") > 0);
    assert_json(info, "{'limits': {'max_json': 268435456, 'max_structure': 16777216,"
                      " 'max_body': 68719476736, 'max_nesting': 32, 'max_dimensions': 8,"
                      " 'max_buffers': 100000, 'max_jobs': 1024, 'max_client_connections': 128,"
                      " 'max_clients': 256, 'max_connections': 1024, 'job_ttl': 600}}");
}

static void an_unknown_path_is_not_found(void)
{
    const char *const *paths = WORDS("/nowhere", "/v1", "/v0/info", "/v1/infos", "/v1/info/more",
                                     "/v1/buffersx", "/x/../v1/info");
    for (; *paths; paths++)
        assert_refused(GET(*paths), "not_found");
}

static void a_wrong_method_is_told_the_right_ones(void)
{
    const char *const tries[][3] = {
        {"POST", "/healthz", "GET"},      {"DELETE", "/v1/info", "GET"},
        {"GET", "/v1/sync", "POST"},      {"PUT", "/v1/ops/cholesky", "POST"},
        {"DELETE", "/v1/buffers", "GET"}, {"POST", "/v1/buffers/x", "PATCH"},
        {"PUT", "/v1/jobs/1", "DELETE"},  {"BREW", "/v1/ops", "GET"}};
    for (size_t i = 0; i < ND_COUNT(tries); i++) {
        const api_reply reply = http_send(tries[i][0], (api_request){tries[i][1]});
        assert_refused(reply, "method_not_allowed");
        assert_contains(header(reply, "Allow"), tries[i][2]);
        assert_null(strstr(header(reply, "Allow"), tries[i][0]));
    }
}

static void a_connection_outlasts_replies_and_small_refusals(void)
{
    api_wire *wire = UNANSWERED("PUT", "/v1/buffers/x", json("[1]"));
    assert_status(wire_reply(wire), 201);
    assert_status(wire_finish(wire_begin(wire, "PUT", (api_request){"/nowhere", json("[1]")})),
                  404);
    assert_status(wire_finish(wire_begin(wire, "PUT", (api_request){"/v1/buffers/x", json("[")})),
                  400);

    wire_begin(wire, "DELETE", (api_request){"/v1/buffers/x"});
    wire_begin(wire, "GET", (api_request){"/v1/buffers/x"});
    assert_status(wire_reply(wire), 204);
    assert_refused(wire_reply(wire), "not_found");
}

static void a_request_meant_for_another_instance_is_refused(void)
{
    const char *instance = header(GET("/healthz"), "X-Numd-Instance");
    const char *pinned = text("X-Numd-Instance: %s", instance);
    assert_header(GET("/nowhere"), "X-Numd-Instance", instance);
    assert_status(PUT("/v1/buffers/x", json("[1]"), .headers = {pinned}), 201);

    use_daemon(ON_CPU);
    const api_reply reply = PUT("/v1/buffers/x", json("[1]"), .headers = {pinned});
    assert_refused(reply, "restarted");
    assert_string_not_equal(header(reply, "X-Numd-Instance"), instance);
    assert_string_equal(buffer_names(), "");
}

static api_reply small_call(api_wire *wire)
{
    wire_send(wire_begin(wire, "POST", (api_request){"/v1/ops/cholesky", json("[[1]]")}), SIZE_MAX);
    return wire_reply(wire);
}

/* False if the job ended too soon to tell, or the signal overtook the call behind it. */
static bool stop_with_work_queued(int effort)
{
    use_daemon(ON_CPU);
    act_as("late");
    api_wire *late = UNANSWERED("GET", "/healthz");
    assert_status(wire_reply(late), 200);

    act_as("main");
    const char *job = keep_busy(effort + 1);
    api_wire *queued = STALLED("POST", "/v1/ops/cholesky", json("{'a': [[49]]}"));
    assert_true(wire_send(queued, SIZE_MAX));
    if (GET(text("%s?wait=0.01", job_path(job))).status != 202) return false;

    act_as("late");
    kill(current_daemon()->pid, SIGTERM);
    api_reply refusal;
    eventually((refusal = small_call(late)).status != 200);
    const api_reply answer = wire_reply(queued);
    assert_ok(test_daemon_stop(current_daemon()));
    if (refusal.status == 0 || answer.status == 503) return false;
    assert_refused(refusal, "unavailable");
    assert_computed(output(answer, "factor"), F64, TENSOR(F64, "1,1", 7));
    return true;
}

static void sigterm_finishes_queued_work_and_refuses_new(void)
{
    with_growing_effort(stop_with_work_queued);
}

static void idle_and_stalled_connections_do_not_keep_it_from_stopping(void)
{
    use_daemon(ON_CPU);
    wire_open();
    api_wire *upload = STALLED("PUT", "/v1/buffers/x", npy(noise(100000, 1)));
    kill(current_daemon()->pid, SIGTERM);
    const api_reply reply = wire_reply(upload);
    if (reply.status) assert_refused(reply, "unavailable");
    assert_ok(test_daemon_stop(current_daemon()));
}

int main(void)
{
    const api_case cases[] = {
        CASE(health_and_readiness_answer),
        CASE(info_describes_the_daemon_and_the_caller),
        CASE(an_unknown_path_is_not_found),
        CASE(a_wrong_method_is_told_the_right_ones),
        CASE(a_connection_outlasts_replies_and_small_refusals),
        CASE(a_request_meant_for_another_instance_is_refused),
        CASE(sigterm_finishes_queued_work_and_refuses_new),
        CASE(idle_and_stalled_connections_do_not_keep_it_from_stopping),
    };
    return run_cases(cases, WORDS(ON_CPU));
}
