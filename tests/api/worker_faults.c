/* The ways in which a round of several workers ends without a step. */
#include <signal.h>

#include "tests/api/harness/workers.h"

/* Workers 0 and 1 of three are waiting for step 1, one on a connection and one as a job. */
typedef struct {
    api_holdings before;
    api_wire *wire;
    const char *job;
} pair;

static pair two_wait(void)
{
    pair two = {holdings()};
    two.wire = waiting(0, share(0, 1, 100));
    two.job = submit(share(1, 1, 100));
    assert_waiting("[0, 1]");
    return two;
}

static void assert_both_told(pair two, const char *code, const char *words)
{
    assert_refused(wire_reply(two.wire), code, words);
    assert_json(POST("/v1/sync"), "{'failed': ['%s']}", two.job);
    assert_refused(job_result(two.job), code, words);
}

static void assert_round_can_be_redone(int workers)
{
    assert_waiting("[]");
    for (int worker = 0; worker < workers; worker++)
        submit(share(worker, 1, 1));
    assert_weights(-1, -2);
}

static void the_timeout_names_those_who_are_missing(void)
{
    define_workers(12, "'timeout': 1");
    const api_holdings before = holdings();
    const char *job = submit(share(9, 1, 100));
    const api_reply direct = http_send("POST", share(1, 1, 100));
    for (int i = 0; i < 2; i++) {
        const api_reply reply = i ? direct : job_result(job);
        assert_refused(reply, "workers_missing", "step 1", "10 of its 12");
        assert_json(reply, "{'error': {'missing': [0, 2, 3, 4, 5, 6, 7, 8, 10, 11]}}");
    }
    assert_unchanged(before);
    assert_status(DEFINE("{'algorithm': 'sgd', 'lr': 1, 'params': ['w'], 'workers': 12}"), 200);
    assert_round_can_be_redone(12);
}

static void a_resend_does_not_put_the_timeout_off(void)
{
    define_workers(2, "'timeout': 0.3");
    api_wire *wire = wire_unanswered("POST", share(0, 1, 1));
    for (int resends = 0; !wire_stirs(wire, 100); resends++) {
        assert_true(resends < 100);
        api_wire *next = wire_unanswered("POST", share(0, 1, 1));
        if (!strcmp(string_at(wire_reply(wire), "error.code"), "workers_missing")) return;
        wire = next;
    }
    assert_refused(wire_reply(wire), "workers_missing");
}

static void a_failure_discards_the_round_and_tells_everyone(void)
{
    const struct {
        const char *members, *code, *words;
    } faults[] = {
        {"'grads': {'w': [1, 'NaN']}", "non_finite_gradient", "\"w\""},
        {"'grads': {'w': [1, 2, 3]}", "bad_argument", "worker 2"},
        {"'grads': {'w': {'buffer': 'ghost'}}", "not_found", "ghost"},
        {"'grads': {'w': [1, 2]}, 'lr': 2", "conflict", "lr"},
        {"'grads': {'w': [1, 2]}, 'groups': [{'momentum': 0.5}]", "conflict", "momentum"},
        {"'grads': {'w': [1, 2]}, 'groups': [{}, {}]", "bad_argument", "groups"},
        {"'grads': {'w': [1, 2]}, 'grad_scale': 2", "conflict", "grad_scale"},
        {"'grads': {'w': [1, 2]}, 'clip_norm': 2", "conflict", "clip_norm"},
        {"'grads': {'w': [1, 2]}, 'check': false", "conflict", "check"},
    };
    define_workers(3, "");
    for (size_t i = 0; i < ND_COUNT(faults); i++) {
        const pair two = two_wait();
        assert_refused(STEP("{'worker': 2, 'step': 1, %s}", faults[i].members), faults[i].code,
                       faults[i].words);
        assert_both_told(two, faults[i].code, faults[i].words);
        assert_unchanged(two.before);
    }
    assert_round_can_be_redone(3);
}

static void a_request_that_is_no_part_of_the_round_leaves_it_alone(void)
{
    define_workers(3, "");
    const pair two = two_wait();
    assert_refused(STEP("{'step': 1, 'grads': {'w': [1, 2]}}"), "bad_argument", "worker", "0 to 2");
    assert_refused(STEP("{'worker': 2, 'grads': {'w': [1, 2]}}"), "bad_argument", "step");
    assert_refused(http_send("POST", share(3, 1, 1)), "bad_argument", "worker");
    assert_refused(http_send("POST", share(-1, 1, 1)), "bad_argument", "worker");
    assert_refused(http_send("POST", share(2, 2, 1)), "step_mismatch");
    assert_applied(http_send("POST", share(2, 1, 100)), 1);
    assert_applied(wire_reply(two.wire), 1);
    assert_applied(job_result(two.job), 1);
}

static void no_room_for_the_mean_discards_the_round(void)
{
    use_daemon("--memory", "1MiB");
    optimize(zeros(F32, "75000"), "'algorithm': 'sgd', 'workers': 2");
    put_zeros("w.grad.0", F32, "75000");
    put_zeros("w.grad.1", F32, "75000");
    const api_holdings before = holdings();
    const char *job = SUBMIT(worker_path(0, 1));
    const char *code = string_at(POST(worker_path(1, 1)), "error.code");
    assert_contains("quota_exceeded out_of_memory", code);
    assert_refused(job_result(job), code);
    assert_unchanged(before);
}

static void taking_the_optimizer_away_tells_those_who_wait(void)
{
    define_workers(3, "");
    const api_body file = exported("run");
    pair two = two_wait();
    assert_status(PUT(RUN_STATE, file), 200);
    assert_both_told(two, "conflict", "other state");

    two = two_wait();
    assert_status(DEFINE("{'algorithm': 'sgd', 'workers': 3, 'groups': [{'params': []}, "
                         "{'params': ['w']}]}"),
                  200);
    assert_both_told(two, "conflict", "other groups");

    two = two_wait();
    assert_status(DELETE(RUN), 204);
    assert_both_told(two, "not_found", "deleted");
    assert_weights(0, 0);
}

static void deleting_the_client_tells_those_who_wait(void)
{
    use_daemon(ON_CPU);
    define_workers(3, "");
    const pair two = two_wait();
    assert_status(DELETE(text("/v1/clients/%s", current_client())), 204);
    assert_refused(wire_reply(two.wire), "not_found", "deleted");
    assert_refused(GET(job_path(two.job)), "not_found");
    assert_int_equal(memory_used(), 0);
    define_workers(3, "");
    assert_round_can_be_redone(3);
}

static void a_client_cannot_fill_the_daemon_with_waiting_steps(void)
{
    use_daemon(ON_CPU, "--max-connections", "12", "--max-client-connections", "2");
    define_workers(5, "");
    for (int worker = 0; worker < 3; worker++)
        submit(share(worker, 1, 1));
    assert_refused(http_send("POST", share(3, 1, 1)), "busy", "--max-connections");
    assert_waiting("[]");
}

static void stopping_the_daemon_tells_those_who_wait(void)
{
    use_daemon(ON_CPU);
    define_workers(3, "");
    const pair two = two_wait();
    api_wire *poller = UNANSWERED("GET", text("%s?wait=600", job_path(two.job)));
    assert_false(wire_stirs(poller, 50));
    assert_int_equal(kill(current_daemon()->pid, SIGTERM), 0);
    assert_refused(wire_reply(two.wire), "unavailable", "stopping");
    assert_refused(wire_reply(poller), "unavailable", "stopping");
}

int main(void)
{
    const api_case cases[] = {
        CASE(the_timeout_names_those_who_are_missing),
        CASE(a_resend_does_not_put_the_timeout_off),
        CASE(a_failure_discards_the_round_and_tells_everyone),
        CASE(a_request_that_is_no_part_of_the_round_leaves_it_alone),
        CASE(no_room_for_the_mean_discards_the_round),
        CASE(taking_the_optimizer_away_tells_those_who_wait),
        CASE(deleting_the_client_tells_those_who_wait),
        CASE(a_client_cannot_fill_the_daemon_with_waiting_steps),
        CASE(stopping_the_daemon_tells_those_who_wait),
    };
    return run_cases(cases, NULL);
}
