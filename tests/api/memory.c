/* Accounting against --memory, which is each client's quota and the cap on all of them. */
#include "tests/api/harness/api.h"

enum { LIMIT = 1000000 };

static api_reply try_zeros(const char *name, uint64_t bytes)
{
    return PUT(text("/v1/buffers/%s?zeros=true&dtype=u8&shape=%ju", name, (uintmax_t)bytes));
}

static void memory_used_is_the_bytes_of_the_tensors(void)
{
    assert_json(GET("/v1/info"), "{'memory_used': 0, 'memory_limit': %d}", LIMIT);
    put_zeros("a", F32, "3,5");
    put_buffer("b", noise(1001, 1));
    eventually(memory_used() == 1061);
    assert_status(PUT("/v1/buffers/a?dtype=f16", npy(zeros(F64, "4"))), 200);
    eventually(memory_used() == 1009);
    assert_status(POST("/v1/ops/cholesky?store.factor=L", npy(identities("2,2"))), 200);
    eventually(memory_used() == 1041);
    assert_status(DELETE("/v1/buffers/b"), 204);
    eventually(memory_used() == 40);
}

static void the_quota_holds_to_the_byte(void)
{
    assert_status(try_zeros("most", LIMIT - 10), 201);
    const api_reply refused = try_zeros("rest", 11);
    assert_refused(refused, "quota_exceeded");
    assert_json(refused, "{'error': {'needed': 11, 'used': %d, 'limit': %d}}", LIMIT - 10, LIMIT);
    assert_status(try_zeros("rest", 10), 201);
    assert_json(try_zeros("huge", 5 * ND_GIB), "{'error': {'needed': 5368709120}}");
}

static void whatever_is_past_the_quota_changes_nothing(void)
{
    const api_tensor most = noise(LIMIT * 3 / 5, 2), little = noise(10, 3);
    put_buffer("x", converted(identities("150,32,32"), F32));
    const api_holdings before = holdings();
    const struct {
        const char *method;
        api_request request;
    } too_much[] = {
        {"PUT", {"/v1/buffers/y", npy(most)}},
        {"PUT", {"/v1/buffers/x", npy(most)}},
        {"PUT", {"/v1/buffers/y", npy(most), .chunked = true}},
        {"PUT", {"/v1/buffers/y", json("[%s0]", repeated("0,", LIMIT / 16))}},
        {"PUT", {"/v1/buffers/y?dtype=f64", npy(noise(LIMIT / 16, 4))}},
        {"PUT", {"/v1/buffers/y?dtype=f64", json("{'buffer': 'x'}")}},
        {"PATCH", {"/v1/buffers/x?offset=0", raw(most)}},
        {"POST", {"/v1/buffers", SAFETENSORS({"little", little}, {"most", most})}},
        {"POST", {"/v1/ops/cholesky?a=@x"}},
        {"POST", {"/v1/ops/cholesky?a=@x&store.factor=x&store.info=info"}},
    };
    for (size_t i = 0; i < ND_COUNT(too_much); i++) {
        assert_refused(http_send(too_much[i].method, too_much[i].request), "quota_exceeded");
        assert_unchanged(before);
    }
}

static void a_full_client_can_still_read_rename_and_delete(void)
{
    const api_tensor x = noise(LIMIT, 5);
    put_buffer("x", x);
    for (const char *const *type = WORDS(MEDIA_JSON, MEDIA_NPY, MEDIA_SAFETENSORS, MEDIA_RAW);
         *type; type++)
        assert_same(tensor_of(GET("/v1/buffers/x", .accept = *type)), x);
    assert_same(output(GET("/v1/buffers", .accept = MEDIA_SAFETENSORS), "x"), x);
    assert_json(POST("/v1/sync"), "{'failed': []}");
    assert_status(PUT("/v1/buffers/y?move=true", json("{'buffer': 'x'}")), 201);
    assert_status(DELETE("/v1/buffers/y"), 204);
}

static void clients_share_the_cap_and_reserve_nothing(void)
{
    assert_status(try_zeros("x", LIMIT / 2 + 1), 201);
    act_as("other");
    assert_refused(try_zeros("x", LIMIT / 2), "out_of_memory");
    assert_refused(PUT("/v1/buffers/x", npy(noise(LIMIT / 2, 6))), "out_of_memory");
    assert_refused(try_zeros("x", LIMIT + 1), "quota_exceeded");
    assert_int_equal(memory_used(), 0);

    act_as("main");
    assert_status(DELETE("/v1/buffers/x"), 204);
    act_as("other");
    assert_status(try_zeros("x", LIMIT), 201);
}

static void a_body_counts_while_it_is_on_its_way(void)
{
    api_wire *upload = STALLED("PUT", "/v1/buffers/x", npy(noise(LIMIT * 3 / 5, 7)));
    eventually(memory_used() == LIMIT * 3 / 5);
    assert_refused(try_zeros("y", LIMIT / 2), "quota_exceeded");
    wire_close(upload);
    eventually(memory_used() == 0);
    assert_status(try_zeros("y", LIMIT), 201);
}

static void a_jobs_result_counts_until_it_is_deleted(void)
{
    const api_tensor a = identities("100,8,8");
    const char *id = SUBMIT("/v1/ops/cholesky", npy(a), MEDIA_SAFETENSORS);
    const api_reply result = job_result(id);
    const uint64_t held = output(result, "factor").bytes + output(result, "info").bytes;
    eventually(memory_used() == held);
    assert_status(DELETE(job_path(id)), 204);
    eventually(memory_used() == 0);

    assert_refused(job_result(SUBMIT("/v1/ops/cholesky", npy(zeros(F64, "100,8,8")))),
                   "not_positive_definite");
    eventually(memory_used() == 0);
}

/* Whichever of a call's allocations is the one to fail, those before it are given back. */
static void an_op_that_runs_out_at_any_point_leaks_nothing(void)
{
    const api_body inputs =
        SAFETENSORS({"a", zeros(F16, "40,8,8")}, {"b", random_tensor(I32, "40,8,4", 8)});
    int refusals = 0;
    for (uint64_t room = 0;; room += 2000, refusals++) {
        assert_status(try_zeros("filler", LIMIT - room), 201);
        const api_reply reply = POST("/v1/ops/spd_solve?jitter=1", inputs);
        if (reply.status == 200) break;
        assert_refused(reply, "quota_exceeded");
        assert_status(DELETE("/v1/buffers/filler"), 204);
        eventually(memory_used() == 0);
    }
    assert_true(refusals > 10);
}

int main(void)
{
    const api_case cases[] = {
        CASE(memory_used_is_the_bytes_of_the_tensors),
        CASE(the_quota_holds_to_the_byte),
        CASE(whatever_is_past_the_quota_changes_nothing),
        CASE(a_full_client_can_still_read_rename_and_delete),
        CASE(clients_share_the_cap_and_reserve_nothing),
        CASE(a_body_counts_while_it_is_on_its_way),
        CASE(a_jobs_result_counts_until_it_is_deleted),
        CASE(an_op_that_runs_out_at_any_point_leaks_nothing),
    };
    return run_cases(cases, WORDS("--memory", "1MB"));
}
