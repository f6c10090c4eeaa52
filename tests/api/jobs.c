/* Jobs, sync, and the order in which a client's requests take effect. */
#include "tests/api/harness/api.h"

static const char *submit_square_root(double value)
{
    return SUBMIT("/v1/ops/cholesky", json("{'a': [[%g]]}", value));
}

static void assert_root(api_tensor factor, double root)
{
    assert_computed(factor, F64, TENSOR(F64, "1,1", root));
}

static void a_job_holds_its_reply_until_it_is_deleted(void)
{
    const api_reply queued =
        POST("/v1/ops/cholesky", json("{'a': [[9]]}"), .headers = {"Prefer: respond-async"});
    const char *id = string_at(assert_status(queued, 202), "job");
    assert_header(queued, "Location", job_path(id));
    assert_root(output(job_result(id), "factor"), 3);
    assert_root(output(GET(job_path(id)), "factor"), 3);
    assert_status(DELETE(job_path(id)), 204);
    assert_refused(GET(job_path(id)), "not_found");
    assert_refused(DELETE(job_path(id)), "not_found");
}

static void a_job_gives_the_reply_that_the_call_would_have_had(void)
{
    const api_tensor a = TENSOR(F32, "2,1,1", 4, -1);
    const api_request calls[] = {{"/v1/ops/cholesky?check=false", npy(a)},
                                 {"/v1/ops/cholesky?jitter=2", npy(a), MEDIA_SAFETENSORS},
                                 {"/v1/ops/cholesky?jitter=2&store.factor=L", npy(a)},
                                 {"/v1/ops/cholesky", npy(a)},
                                 {"/v1/ops/cholesky?a=@ghost"}};
    for (size_t i = 0; i < ND_COUNT(calls); i++) {
        const api_reply direct = http_send("POST", calls[i]), later = job_result(submit(calls[i]));
        assert_media(assert_status(later, direct.status), direct.body.type);
        assert_int_equal(later.body.length, direct.body.length);
        assert_memory_equal(later.body.data, direct.body.data, direct.body.length);
    }
    const api_reply unchecked = job_result(submit(calls[0]));
    assert_header(unchecked, "X-Numd-Failed", "1");
    assert_contains(header(unchecked, "Server-Timing"), "device;dur=");
}

static void a_call_that_cannot_be_read_is_never_queued(void)
{
    assert_refused(
        POST("/v1/ops/cholesky", json("{'a': [[1"), .headers = {"Prefer: respond-async"}),
        "bad_request");
    assert_json(POST("/v1/sync"), "{'failed': []}");
}

static void unknown_jobs_and_bad_waits_are_refused(void)
{
    for (const char *const *id = WORDS("0", "-1", "nonsense", "99999999999999999999999"); *id; id++)
        assert_refused(GET(job_path(*id)), "not_found");
    const char *path = job_path(submit_square_root(4));
    assert_refused(GET(text("%s?wait=soon", path)), "bad_argument", "wait");
    assert_refused(GET(text("%s?wait=-1", path)), "bad_argument", "wait");
    assert_refused(GET(text("%s?wiat=1", path)), "bad_request", "wiat", "wait");
}

static bool see_a_job_pending(int effort)
{
    const char *id = keep_busy(effort);
    const bool outlasted_the_wait = GET(text("%s?wait=0.001", job_path(id))).status == 202;
    assert_json(job_result(id), "{'factor': {'buffer': 'load'}}");
    return outlasted_the_wait;
}

static void a_pending_job_is_202_until_the_wait_is_long_enough(void)
{
    with_growing_effort(see_a_job_pending);
}

static void sync_waits_and_lists_the_failures_not_yet_fetched(void)
{
    const char *busy = keep_busy(0), *first = submit_square_root(-1);
    const char *good = submit_square_root(4), *second = submit_square_root(-2);
    assert_json(POST("/v1/sync"), "{'failed': ['%s', '%s']}", first, second);
    assert_false(job_is_pending(busy));
    assert_root(output(GET(job_path(good)), "factor"), 2);

    assert_refused(GET(job_path(first)), "not_positive_definite");
    assert_refused(POST("/v1/ops/cholesky", json("[[-3]]")), "not_positive_definite");
    assert_json(POST("/v1/sync"), "{'failed': ['%s']}", second);
    assert_status(DELETE(job_path(second)), 204);
    assert_json(POST("/v1/sync"), "{'failed': []}");
}

static void names_are_resolved_in_queue_order(void)
{
    put_buffer("x", TENSOR(F64, "1,1", 65536));
    keep_busy(0);
    const char *too_soon = SUBMIT("/v1/ops/cholesky?a=@y");
    SUBMIT("/v1/ops/cholesky?a=@x&store.factor=y");
    for (int i = 0; i < 3; i++)
        SUBMIT("/v1/ops/cholesky?a=@y&store.factor=y");
    assert_root(get_buffer("y"), 2);
    assert_refused(job_result(too_soon), "not_found");
}

static void writes_take_their_turn_behind_jobs(void)
{
    const struct {
        const char *method;
        api_request request;
    } writes[] = {{"PUT", {"/v1/buffers/x", json("[[100]]")}},
                  {"PATCH", {"/v1/buffers/x?offset=0", raw(TENSOR(F64, "1", 100))}},
                  {"DELETE", {"/v1/buffers/x"}}};
    for (size_t i = 0; i < ND_COUNT(writes); i++) {
        put_buffer("x", TENSOR(F64, "1,1", 9));
        keep_busy(0);
        const char *reader = SUBMIT("/v1/ops/cholesky?a=@x");
        assert_in_range(http_send(writes[i].method, writes[i].request).status, 200, 204);
        assert_root(output(job_result(reader), "factor"), 3);
    }
}

static void a_request_takes_its_place_once_it_is_received_whole(void)
{
    put_buffer("a", TENSOR(F64, "1,1", 1));
    api_wire *call = STALLED("POST", "/v1/ops/spd_solve", json("{'a': {'buffer': 'a'}, 'b': [8]}"));
    api_wire *upload = STALLED("PUT", "/v1/buffers/a", npy(TENSOR(F64, "1,1", 4)));
    put_buffer("a", TENSOR(F64, "1,1", 16));
    assert_status(wire_finish(upload), 200);
    assert_computed(output(wire_finish(call), "x"), F64, TENSOR(F64, "1", 2));
}

static void a_call_runs_even_if_its_caller_leaves(void)
{
    keep_busy(0);
    wire_close(UNANSWERED("POST", "/v1/ops/cholesky?store.factor=L", json("{'a': [[25]]}")));
    eventually(GET("/v1/buffers/L").status == 200);
    assert_root(get_buffer("L"), 5);
}

static void deleting_a_pending_job_leaks_nothing(void)
{
    keep_busy(0);
    const char *id = submit_square_root(4);
    assert_status(DELETE(job_path(id)), 204);
    assert_json(POST("/v1/sync"), "{'failed': []}");
    assert_refused(GET(job_path(id)), "not_found");
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_job_holds_its_reply_until_it_is_deleted),
        CASE(a_job_gives_the_reply_that_the_call_would_have_had),
        CASE(a_call_that_cannot_be_read_is_never_queued),
        CASE(unknown_jobs_and_bad_waits_are_refused),
        CASE(a_pending_job_is_202_until_the_wait_is_long_enough),
        CASE(sync_waits_and_lists_the_failures_not_yet_fetched),
        CASE(names_are_resolved_in_queue_order),
        CASE(writes_take_their_turn_behind_jobs),
        CASE(a_request_takes_its_place_once_it_is_received_whole),
        CASE(a_call_runs_even_if_its_caller_leaves),
        CASE(deleting_a_pending_job_leaks_nothing),
    };
    return run_cases(cases, NULL);
}
