/* Each limit, set low: what is within it is served, and what is past it is refused. */
#include "tests/api/harness/api.h"

enum { MAX_BODY = 65536, MAX_JSON = 8192, MAX_STRUCTURE = 1024 };

static api_body list_of_length(size_t length)
{
    return json("[%s%*d]", repeated("0.50000000000000000,", length / 20 - 1),
                (int)(18 + length % 20), 1);
}

static void info_shows_the_limits_that_were_set(void)
{
    assert_json(GET("/v1/info"),
                "{'limits': {'max_body': %d, 'max_json': %d, 'max_structure': %d,"
                " 'max_nesting': 5, 'max_buffers': 3, 'max_jobs': 2}}",
                MAX_BODY, MAX_JSON, MAX_STRUCTURE);
}

static void assert_limit_lies_between(api_body within, api_body past)
{
    for (int chunked = 0; chunked < 2; chunked++) {
        assert_status(PUT("/v1/buffers/x", within, .chunked = chunked), chunked ? 200 : 201);
        const api_holdings before = holdings();
        assert_refused(PUT("/v1/buffers/x", past, .chunked = chunked), "too_large");
        assert_refused(PUT("/v1/buffers/x", labelled(past, NULL), .chunked = chunked), "too_large");
        assert_unchanged(before);
    }
}

static void max_body_bounds_binary_bodies(void)
{
    const size_t most = MAX_BODY - (npy(noise(MAX_BODY, 1)).length - MAX_BODY);
    assert_limit_lies_between(npy(noise(most, 1)), npy(noise(most + 1, 2)));

    put_zeros("x", U8, text("%d", 2 * MAX_BODY));
    assert_status(PATCH("/v1/buffers/x?offset=0", raw(noise(MAX_BODY, 3))), 200);
    assert_refused(PATCH("/v1/buffers/x?offset=0", raw(noise(MAX_BODY + 1, 4)), .chunked = true),
                   "too_large");
}

static void max_json_bounds_json_bodies(void)
{
    assert_limit_lies_between(list_of_length(MAX_JSON), list_of_length(MAX_JSON + 1));
}

static void max_json_bounds_json_replies(void)
{
    put_buffer("a", random_spd(F64, "40,40", 5));
    const api_holdings before = holdings();
    assert_refused(GET("/v1/buffers/a"), "too_large");
    assert_refused(POST("/v1/ops/cholesky?a=@a&store.info=info"), "too_large");
    assert_unchanged(before);
    assert_status(POST("/v1/ops/cholesky?a=@a", .accept = MEDIA_NPY), 200);

    put_zeros("short numbers", F64, "1000");
    assert_status(GET(buffer_path("short numbers")), 200);
}

static void max_structure_bounds_json_other_than_numbers(void)
{
    assert_limit_lies_between(list_of_length(4 * MAX_STRUCTURE),
                              json("{'buffer': '%s'}", repeated("n", MAX_STRUCTURE)));
}

static void max_structure_bounds_safetensors_headers(void)
{
    const api_tensor x = noise(4, 6);
    assert_limit_lies_between(SAFETENSORS({repeated("n", MAX_STRUCTURE / 8), x}),
                              SAFETENSORS({repeated("n", MAX_STRUCTURE), x}));
}

static void max_nesting_bounds_json_depth(void)
{
    assert_limit_lies_between(json("[[[[[1]]]]]"), json("[[[[[[1]]]]]]"));
}

static void max_buffers_bounds_each_client(void)
{
    const api_tensor x = identities("1,1");
    put_buffer("a", x);
    put_buffer("b", x);
    const api_holdings before = holdings();
    assert_refused(POST("/v1/buffers", SAFETENSORS({"c", x}, {"d", x})), "too_large");
    assert_refused(POST("/v1/ops/cholesky?a=@a&store.factor=c&store.info=d"), "too_large");
    assert_unchanged(before);

    assert_status(POST("/v1/buffers", SAFETENSORS({"b", x}, {"c", x})), 200);
    assert_refused(PUT("/v1/buffers/d", npy(x)), "too_large");
    assert_status(PUT("/v1/buffers/c", npy(x)), 200);
    assert_status(PUT("/v1/buffers/d?move=true", json("{'buffer': 'c'}")), 201);
    act_as("other");
    put_buffer("a", x);
}

static void max_jobs_bounds_each_client(void)
{
    const api_request call = {"/v1/ops/cholesky", json("{'a': [[4]]}")};
    const char *first = submit(call);
    submit(call);
    assert_refused(POST(call.path, call.body, .headers = {"Prefer: respond-async"}), "busy");
    assert_json(POST("/v1/sync"), "{'failed': []}");
    assert_status(DELETE(job_path(first)), 204);
    submit(call);
    act_as("other");
    submit(call);
}

static void job_ttl_frees_results(void)
{
    use_daemon(ON_CPU, "--job-ttl", "1");
    const double start = nd_now();
    const char *id = SUBMIT("/v1/ops/cholesky", json("{'a': [[4]]}"));
    assert_status(POST("/v1/sync"), 200);
    eventually(memory_used() == 0);
    assert_true(nd_now() - start >= 1);
    assert_refused(GET(job_path(id)), "not_found");
}

static void max_clients_counts_those_that_hold_something(void)
{
    use_daemon(ON_CPU, "--max-clients", "2");
    put_zeros("x", U8, "1");
    act_as("second");
    put_zeros("x", U8, "0");
    act_as("third");
    assert_refused(PUT("/v1/buffers/x", json("[1]")), "busy");
    assert_status(GET("/healthz"), 200);

    act_as("second");
    assert_status(DELETE("/v1/buffers/x"), 204);
    for (int i = 0; i < 10; i++) {
        act_as(text("passing%d", i));
        eventually(POST("/v1/ops/cholesky", json("{'a': [[4]]}")).status == 200);
    }
    act_as("main");
    assert_string_equal(buffer_names(), "x");
}

static void max_client_connections_bounds_each_client(void)
{
    use_daemon(ON_CPU, "--max-client-connections", "2");
    api_wire *first = STALLED("PUT", "/v1/buffers/a", json("[1]"));
    STALLED("PUT", "/v1/buffers/b", json("[2]"));
    assert_refused(PUT("/v1/buffers/c", json("[3]")), "busy");
    assert_status(GET("/healthz"), 200);
    assert_status(GET("/readyz"), 200);
    act_as("other");
    put_zeros("x", U8, "1");

    act_as("main");
    wire_close(first);
    eventually(PUT("/v1/buffers/c", json("[3]")).status == 201);
}

static bool a_new_connection_is_served(api_wire **wire)
{
    *wire = HEAD_ONLY("GET", "/v1/info");
    if (wire_reply(*wire).status == 200) return true;
    wire_close(*wire);
    return false;
}

static void max_connections_bounds_the_daemon(void)
{
    use_daemon(ON_CPU, "--max-connections", "8");
    api_wire *held = NULL, *extra = NULL;
    for (int i = 0; i < 8; i++)
        assert_true(a_new_connection_is_served(&held));
    assert_false(a_new_connection_is_served(&extra));
    wire_close(held);
    eventually(a_new_connection_is_served(&extra));
}

static void host_memory_bounds_the_json_on_its_way(void)
{
    use_daemon(ON_CPU, "--host-memory", "32MiB");
    const api_body body = list_of_length(2 * ND_MIB);
    /* Uploads that arrive together may be refused together, and so leave room for another. */
    api_wire *uploads[64];
    size_t count = 0;
    api_reply reply;
    do {
        uploads[count] = HEAD_ONLY("PUT", "/v1/buffers/stalled", body);
        wire_send(uploads[count++], body.length - 1);
        reply = PUT("/v1/buffers/x", body);
    } while (reply.status <= 201 && count < ND_COUNT(uploads));
    assert_refused(reply, "busy");
    assert_status(GET("/healthz"), 200);

    for (size_t i = 0; i < count; i++)
        wire_close(uploads[i]);
    eventually(PUT("/v1/buffers/x", body).status <= 201);
}

static void host_memory_counts_what_has_come_and_what_it_becomes(void)
{
    use_daemon(ON_CPU, "--host-memory", "4MiB");
    const api_body body = list_of_length(3 * ND_MIB);
    HEAD_ONLY("PUT", "/v1/buffers/stalled", body);
    HEAD_ONLY("PUT", "/v1/buffers/stalled", body);
    assert_status(PUT("/v1/buffers/x", body), 201);
    assert_refused(PUT("/v1/buffers/x", list_of_length(5 * ND_MIB)), "too_large");

    static char strings[3 * 100000 + 2] = "[";
    for (size_t at = 1; at + 1 < sizeof strings; at += 3)
        memcpy(strings + at, at + 4 < sizeof strings ? "\"\"," : "\"\"]", 4);
    assert_refused(PUT("/v1/buffers/x", json_body(strings)), "too_large");
}

static void a_download_counts_among_a_clients_connections(void)
{
    use_daemon(ON_CPU, "--max-client-connections", "1");
    assert_status(PUT("/v1/buffers/x?zeros=true&dtype=u8&shape=64000000"), 201);
    api_wire *download = UNANSWERED("GET", "/v1/buffers/x", .accept = "application/octet-stream");
    assert_int_equal(wire_reply_head(download).status, 200);
    assert_refused(GET("/v1/info"), "busy");
    wire_close(download);
    eventually(GET("/v1/info").status == 200);
}

int main(void)
{
    const api_case cases[] = {
        CASE(info_shows_the_limits_that_were_set),
        CASE(max_body_bounds_binary_bodies),
        CASE(max_json_bounds_json_bodies),
        CASE(max_json_bounds_json_replies),
        CASE(max_structure_bounds_json_other_than_numbers),
        CASE(max_structure_bounds_safetensors_headers),
        CASE(max_nesting_bounds_json_depth),
        CASE(max_buffers_bounds_each_client),
        CASE(max_jobs_bounds_each_client),
        CASE(job_ttl_frees_results),
        CASE(max_clients_counts_those_that_hold_something),
        CASE(max_client_connections_bounds_each_client),
        CASE(max_connections_bounds_the_daemon),
        CASE(host_memory_bounds_the_json_on_its_way),
        CASE(host_memory_counts_what_has_come_and_what_it_becomes),
        CASE(a_download_counts_among_a_clients_connections),
    };
    return run_cases(cases,
                     WORDS(ON_CPU, "--max-body", "64KiB", "--max-json", "8KiB", "--max-structure",
                           "1024", "--max-nesting", "5", "--max-buffers", "3", "--max-jobs", "2"));
}
