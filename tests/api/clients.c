/* Clients: how they are named, and that none sees, delays or disturbs another. */
#include "tests/api/harness/api.h"

static api_reply info_as(const char *name)
{
    return GET("/v1/info", .anonymous = true, .headers = {text("X-Numd-Client: %s", name)});
}

static void the_header_names_the_client(void)
{
    assert_json(GET("/v1/info", .anonymous = true), "{'client': 'default'}");
    for (const char *const *name = WORDS("a", "Lab_7-b", repeated("n", 64)); *name; name++)
        assert_json(info_as(*name), "{'client': '%s'}", *name);
    for (const char *const *name = WORDS("a b", "a.b", "../a", "é", repeated("n", 65)); *name;
         name++)
        assert_refused(info_as(*name), "bad_argument", "client");
}

static void the_back_end_is_the_one_asked_for_and_is_ready(void)
{
    assert_json(GET("/v1/info"), "{'backend': '%s'}", test_backend());
    assert_status(GET("/readyz"), 200);
}

static void buffers_belong_to_one_client(void)
{
    put_buffer("x", TENSOR(F64, "1,1", 4));
    const api_holdings before = holdings();

    act_as("MAIN");
    assert_string_equal(buffer_names(), "");
    assert_int_equal(memory_used(), 0);
    assert_refused(GET("/v1/buffers/x"), "not_found");
    assert_refused(DELETE("/v1/buffers/x"), "not_found");
    assert_refused(POST("/v1/ops/cholesky?a=@x"), "not_found");
    assert_status(PUT("/v1/buffers/x", json("[1, 2]")), 201);

    act_as("main");
    assert_unchanged(before);
}

static void jobs_belong_to_one_client(void)
{
    const char *id = SUBMIT("/v1/ops/cholesky", json("{'a': [[-1]]}"));
    act_as("other");
    assert_refused(GET(job_path(id)), "not_found");
    assert_refused(DELETE(job_path(id)), "not_found");
    assert_json(POST("/v1/sync"), "{'failed': []}");
    act_as("main");
    assert_json(POST("/v1/sync"), "{'failed': ['%s']}", id);
}

static void memory_that_another_client_freed_shows_none_of_its_bytes(void)
{
    for (size_t order = 4; order <= 256; order *= 4) {
        const api_tensor eye = identities(text("%zu,%zu", order, order));
        act_as("main");
        for (const char *const *name = WORDS("a", "b", "c"); *name; name++)
            put_buffer(*name, noise(eye.bytes, order));
        for (const char *const *name = WORDS("a", "b", "c"); *name; name++)
            assert_status(DELETE(buffer_path(*name)), 204);

        act_as("other");
        put_zeros("fresh", F64, eye.shape);
        assert_same(get_buffer("fresh"), zeros(F64, eye.shape));
        assert_close(tensor_of(POST("/v1/ops/cholesky", npy(eye))), eye, 0);
    }
}

/* True if every small call ended within the one long job. */
static bool overtake_a_long_job(int effort)
{
    const api_tensor a = random_spd(F32, "4,4", 1), factor = reference_factor(a);
    const api_body small = npy(converted(a, F32));
    act_as("busy");
    const char *job = keep_busy(effort);

    act_as("main");
    for (int call = 0; call < 5; call++)
        assert_computed(tensor_of(POST("/v1/ops/cholesky", small)), F32, factor);
    put_buffer("small", a);
    assert_same(get_buffer("small"), a);
    assert_status(DELETE("/v1/buffers/small"), 204);

    act_as("busy");
    assert_status(GET("/healthz"), 200);
    assert_status(GET("/readyz"), 200);
    const bool overtook = job_is_pending(job);
    assert_status(job_result(job), 200);
    return overtook;
}

static void small_calls_wait_for_neither_a_busy_client_nor_a_stalled_one(void)
{
    if (getenv("NUMD_TEST_WRAPPER")) skip(); /* such a tool runs one kernel at a time */
    const api_tensor x = noise(10 * ND_MIB, 2);
    act_as("stalled");
    api_wire *upload = STALLED("PUT", "/v1/buffers/x", npy(x));

    with_growing_effort(overtake_a_long_job);

    act_as("stalled");
    assert_string_equal(buffer_names(), "");
    assert_status(wire_finish(upload), 201);
    assert_same(get_buffer("x"), x);
}

static void many_stalled_uploads_hold_nobody_up(void)
{
    const api_body body = npy(noise(100000, 3));
    act_as("stalled");
    for (int i = 0; i < 40; i++)
        STALLED("PUT", "/v1/buffers/x", body);
    act_as("main");
    assert_status(PUT("/v1/buffers/x", body), 201);
    assert_status(GET("/v1/buffers/x", .accept = MEDIA_NPY), 200);
}

static void the_same_input_gives_the_same_bits_beside_other_work(void)
{
    const api_body inputs[] = {npy(converted(random_spd(F32, "50,17,17", 4), F32)),
                               npy(converted(random_spd(F32, "400,400", 5), F32)),
                               npy(random_spd(F64, "2,150,150", 6))};
    api_tensor alone[ND_COUNT(inputs)];
    for (size_t i = 0; i < ND_COUNT(inputs); i++)
        alone[i] = tensor_of(POST("/v1/ops/cholesky", inputs[i]));

    for (int round = 0; round < (test_small() ? 2 : 20); round++) {
        act_as(round % 2 ? "one" : "another");
        if (round % 5 == 0) keep_busy(0);
        const char *beside = SUBMIT("/v1/ops/cholesky", inputs[round % ND_COUNT(inputs)]);
        act_as("main");
        for (size_t i = 0; i < ND_COUNT(inputs); i++)
            assert_same(tensor_of(POST("/v1/ops/cholesky", inputs[i])), alone[i]);
        act_as(round % 2 ? "one" : "another");
        assert_same(tensor_of(job_result(beside)), alone[round % ND_COUNT(inputs)]);
    }
}

static void calls_on_many_connections_each_get_their_own_answer(void)
{
    api_wire *calls[32];
    for (size_t i = 0; i < ND_COUNT(calls); i++) {
        act_as(text("worker%zu", i % 4));
        calls[i] = UNANSWERED("POST", "/v1/ops/cholesky", npy(random_spd(F64, "8,20,20", i)));
    }
    for (size_t i = 0; i < ND_COUNT(calls); i++)
        assert_computed(tensor_of(wire_reply(calls[i])), F64,
                        reference_factor(random_spd(F64, "8,20,20", i)));
}

int main(void)
{
    const api_case cases[] = {
        CASE(the_header_names_the_client),
        CASE(the_back_end_is_the_one_asked_for_and_is_ready),
        CASE(buffers_belong_to_one_client),
        CASE(jobs_belong_to_one_client),
        CASE(memory_that_another_client_freed_shows_none_of_its_bytes),
        CASE(small_calls_wait_for_neither_a_busy_client_nor_a_stalled_one),
        CASE(many_stalled_uploads_hold_nobody_up),
        CASE(the_same_input_gives_the_same_bits_beside_other_work),
        CASE(calls_on_many_connections_each_get_their_own_answer),
    };
    return run_cases(cases, NULL);
}
