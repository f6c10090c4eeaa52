/* If-Match and If-None-Match, on every method and every kind of resource. */
#include "tests/api/harness/api.h"

#define ABSENT "If-None-Match: *"
#define PRESENT "If-Match: *"
#define OTHER "If-Match: \"other\""
#define SGD "'algorithm': 'sgd', 'lr': 1"
#define PRUNER "/v1/pruners/p"

typedef struct {
    const char *method;
    api_request request;
} change;

static const char *etag(const char *path)
{
    return header(GET(path), "ETag");
}

static api_reply send_if(change what, const char *condition)
{
    add_header(&what.request, condition);
    return http_send(what.method, what.request);
}

static void assert_each_refused(const change *changes, size_t count, const char *condition,
                                const char *code)
{
    const api_holdings before = holdings();
    for (size_t i = 0; i < count; i++)
        assert_refused(send_if(changes[i], condition), code);
    assert_unchanged(before);
}

static void every_way_to_change_a_buffer_honours_both(void)
{
    const api_body from = json("{'buffer': 'source'}");
    const change changes[] = {
        {"PUT", {"/v1/buffers/x", json("[2]")}},
        {"PUT", {"/v1/buffers/x?zeros=true&shape=1"}},
        {"PUT", {"/v1/buffers/x", from}},
        {"PUT", {"/v1/buffers/x?move=true", from}},
        {"PATCH", {"/v1/buffers/x?offset=0", raw(TENSOR(U8, "1", 9))}},
        {"DELETE", {"/v1/buffers/x"}},
        {"POST", {"/v1/buffers", SAFETENSORS({"x", zeros(F32, "1")})}},
        {"POST", {"/v1/ops/fill?out_shape=1&store.x=x"}},
        {"POST", {"/v1/ops/cholesky", json("{'a': [[4]], 'store': {'info': 'x'}}")}}};
    for (size_t i = 0; i < 2 * ND_COUNT(changes); i++) {
        const change *what = &changes[i / 2];
        put_buffer("source", TENSOR(F64, "1", 3));
        put_buffer("x", TENSOR(F64, "1", 0));
        const char *stale = etag("/v1/buffers/x");
        put_buffer("x", TENSOR(F64, "1", 1));
        const char *tag = etag("/v1/buffers/x");

        assert_each_refused(what, 1, ABSENT, "exists");
        assert_each_refused(what, 1, text("If-None-Match: %s, W/%s", stale, tag), "exists");
        assert_each_refused(what, 1, text("If-Match: %s, W/%s", stale, tag), "changed");
        const char *holds =
            i % 2 ? text("If-None-Match: %s", stale) : text("If-Match: %s, %s", stale, tag);
        assert_in_range(send_if(*what, holds).status, 200, 204);
        assert_int_not_equal(GET("/v1/buffers/x", .headers = {text("If-Match: %s", tag)}).status,
                             200);
    }
}

static void what_is_absent_can_only_be_created(void)
{
    const change creations[] = {{"PUT", {"/v1/buffers/w", json("{'dtype': 'f32', 'data': [1]}")}},
                                {"PUT", {RUN, json("{%s, 'params': ['w']}", SGD)}},
                                {"POST", {"/v1/ops/fill?out_shape=1&store.x=x"}},
                                {"POST", {"/v1/buffers", SAFETENSORS({"y", zeros(F32, "1")})}}};
    for (size_t i = 0; i < ND_COUNT(creations); i++) {
        assert_each_refused(&creations[i], 1, PRESENT, "changed");
        assert_in_range(send_if(creations[i], ABSENT).status, 200, 201);
        assert_each_refused(&creations[i], 1, ABSENT, "exists");
    }
    for (const char *const *path = WORDS("/v1/buffers/ghost", "/v1/optimizers/ghost", PRUNER);
         *path; path++) {
        assert_refused(DELETE(*path, .headers = {ABSENT}), "not_found");
        assert_refused(GET(*path, .headers = {OTHER}), "not_found");
    }
    assert_refused(GET(job_path("ghost"), .headers = {ABSENT}), "not_found");
}

static void a_read_of_what_the_caller_has_is_304(void)
{
    put_zeros("x", F32, "2");
    const char *tag = etag("/v1/buffers/x"), *held = text("If-None-Match: W/%s", tag);
    for (const char *const *method = WORDS("GET", "HEAD"); *method; method++) {
        const change read = {*method, {"/v1/buffers/x"}};
        const api_reply reply = assert_status(send_if(read, held), 304);
        assert_header(reply, "ETag", tag);
        assert_header(reply, "Vary", "Accept");
        assert_int_equal(reply.body.length, 0);
        assert_status(send_if(read, ABSENT), 304);
    }
    assert_refused(GET("/v1/buffers/x", .headers = {held, OTHER}), "changed");
    assert_status(PATCH("/v1/buffers/x?offset=0", raw(TENSOR(F32, "1", 5))), 200);
    assert_same(tensor_of(GET("/v1/buffers/x", .headers = {held})), TENSOR(F32, "2", 5, 0));

    for (const char *const *path = WORDS("/v1/buffers", "/v1/info", "/healthz"); *path; path++) {
        assert_status(GET(*path, .headers = {ABSENT}), 304);
        assert_status(GET(*path, .headers = {held, PRESENT}), 200);
        assert_refused(GET(*path, .headers = {OTHER}), "changed");
    }
}

static void what_changes_under_one_etag_is_always_sent(void)
{
    assert_status(PUT("/v1/buffers/m?mappable=true", json("[1]")), 201);
    optimize(TENSOR(F32, "1", 8), SGD);
    const char *held =
        text("If-None-Match: %s, %s, %s", etag("/v1/buffers/m"), etag("/v1/buffers/w"), etag(RUN));
    const char *state = RUN_STATE;
    for (const char *const *path = WORDS("/v1/buffers/m", "/v1/buffers/w?view=info", RUN, state);
         *path; path++) {
        assert_status(GET(*path, .headers = {held}), 200);
        assert_status(GET(*path, .headers = {ABSENT}), 304);
    }
}

static void every_route_of_an_optimizer_honours_both(void)
{
    optimize(TENSOR(F32, "1", 8), SGD);
    const change changes[] = {{"POST", {RUN_STEP, json("[2]")}},
                              {"PUT", {RUN, json("{%s, 'momentum': 0.5, 'params': ['w']}", SGD)}},
                              {"PUT", {RUN_STATE, exported("run")}},
                              {"DELETE", {RUN}},
                              {"DELETE", {RUN "/waiting?worker=0"}}};
    const char *tag = etag(RUN);
    assert_each_refused(changes, ND_COUNT(changes), ABSENT, "exists");
    assert_each_refused(changes, ND_COUNT(changes), text("If-None-Match: %s", tag), "exists");
    assert_each_refused(changes, ND_COUNT(changes), OTHER, "changed");
    assert_refused(GET(RUN_STATE, .headers = {OTHER}), "changed");
    const char *late_in_a_list = text("If-Match: \"%0100d\", %s", 0, tag);
    for (size_t i = 0; i < ND_COUNT(changes) - 1; i++)
        assert_in_range(send_if(changes[i], late_in_a_list).status, 200, 204);
}

static void pruners_jobs_and_clients_exist_without_an_etag(void)
{
    const change define = {"PUT", {PRUNER, json("{'size': 1, 'm': 1}")}};
    assert_refused(send_if(define, PRESENT), "changed");
    assert_status(send_if(define, ABSENT), 201);
    const char *job = SUBMIT("/v1/ops/fill?out_shape=1");
    assert_status(job_result(job), 200);
    const change changes[] = {define,
                              {"POST", {PRUNER "/gradients", json("[1]")}},
                              {"POST", {PRUNER "/solve?store.x=x", json("[1]")}},
                              {"DELETE", {PRUNER}},
                              {"DELETE", {job_path(job)}}};
    const change empty = {"DELETE", {text("/v1/clients/%s", current_client())}};
    assert_refused(send_if(empty, ABSENT), "exists");
    assert_refused(send_if(empty, OTHER), "changed");
    /* That each then succeeds shows that the refusals have changed nothing. */
    for (size_t i = 0; i < ND_COUNT(changes); i++) {
        assert_refused(send_if(changes[i], ABSENT), "exists");
        assert_refused(send_if(changes[i], OTHER), "changed");
        assert_in_range(send_if(changes[i], PRESENT).status, 200, 204);
    }
    assert_status(send_if(empty, "If-None-Match: \"other\""), 204);
}

static void a_job_is_judged_in_its_turn(void)
{
    keep_busy(0);
    const char *first = SUBMIT("/v1/ops/fill?out_shape=1&value=1&store.x=x", .headers = {ABSENT});
    const char *second = SUBMIT("/v1/ops/fill?out_shape=1&value=2&store.x=x", .headers = {ABSENT});
    assert_status(job_result(first), 200);
    assert_refused(job_result(second), "exists", "\"x\"");
    assert_same(get_buffer("x"), TENSOR(F32, "1", 1));
}

static void an_inference_that_stores_honours_them(void)
{
    const change infer = {
        "POST",
        {"/v2/models/fill/infer", json("{'parameters': {'out_shape': '1', 'store.x': 'x'}}")}};
    assert_status(send_if(infer, ABSENT), 200);
    assert_json(assert_status(send_if(infer, ABSENT), 412), "{'code': 'exists'}");
}

static void a_precondition_that_cannot_be_judged_is_refused(void)
{
    const change aimless[] = {{"POST", {"/v1/sync"}},
                              {"POST", {"/v1/snapshots"}},
                              {"POST", {"/v1/ops/fill?out_shape=1"}}};
    assert_each_refused(aimless, ND_COUNT(aimless), ABSENT, "bad_request");
    assert_each_refused(aimless, ND_COUNT(aimless), PRESENT, "bad_request");

    put_zeros("x", F32, "1");
    const change removal = {"DELETE", {"/v1/buffers/x"}};
    for (const char *const *list =
             WORDS("bare", "\"open", "\"a\" \"b\"", "W/*", "**", ",", text("\"%05000d\"", 0));
         *list; list++)
        assert_each_refused(&removal, 1, text("If-None-Match: %s", *list), "bad_request");
    assert_each_refused(&removal, 1, "If-Unmodified-Since: Sat, 29 Oct 1994 19:43:31 GMT",
                        "bad_request");
}

static void a_part_of_an_upload_does_not_replace_the_whole(void)
{
    put_zeros("x", U8, "4");
    const change parts[] = {{"PUT", {"/v1/buffers/x?dtype=u8&shape=1", raw(TENSOR(U8, "1", 9))}},
                            {"PATCH", {"/v1/buffers/x?offset=0", raw(TENSOR(U8, "1", 9))}}};
    assert_each_refused(parts, ND_COUNT(parts), "Content-Range: bytes 3-3/4", "bad_request");
}

/* Each list is drawn from items that resemble the buffer's tag, and is split over two lines. */
static void a_list_matches_if_one_of_its_items_does(void)
{
    put_zeros("x", F32, "1");
    const char *tag = etag("/v1/buffers/x");
    const int inner = (int)strlen(tag) - 2;
    const char *const items[] = {tag,
                                 text("W/%s", tag),
                                 text("\"%.*s0\"", inner, tag + 1),
                                 text("\"%.*s\"", inner - 1, tag + 1),
                                 "\",*,\"",
                                 "\"*\"",
                                 "\"\"",
                                 "W/\"W/\""};
    const char *const separators[] = {",", " , ", ",\t,"};
    unsigned seed = 13;
    for (int round = 0; round < 100; round++) {
        const char *lines[2];
        bool strong = false, weak = false;
        for (int line = 0; line < 2; line++) {
            const size_t a = rand_r(&seed) % ND_COUNT(items), b = rand_r(&seed) % ND_COUNT(items);
            lines[line] = text("%s%s%s", items[a], separators[round % 3], items[b]);
            strong |= a == 0 || b == 0;
            weak |= a <= 1 || b <= 1;
        }
        assert_status(GET("/v1/buffers/x", .headers = {text("If-Match: %s", lines[0]),
                                                       text("if-match: %s", lines[1])}),
                      strong ? 200 : 412);
        assert_status(GET("/v1/buffers/x", .headers = {text("If-None-Match: %s", lines[0]),
                                                       text("If-None-Match: %s", lines[1])}),
                      weak ? 304 : 200);
    }
}

static void a_refused_write_does_not_put_off_expiry(void)
{
    const change claim = {"PUT", {"/v1/buffers/lease", json("[2]")}};
    assert_status(PUT("/v1/buffers/lease?ttl=0.5", json("[1]")), 201);
    eventually(send_if(claim, ABSENT).status == 201);
}

int main(void)
{
    const api_case cases[] = {
        CASE(every_way_to_change_a_buffer_honours_both),
        CASE(what_is_absent_can_only_be_created),
        CASE(a_read_of_what_the_caller_has_is_304),
        CASE(what_changes_under_one_etag_is_always_sent),
        CASE(every_route_of_an_optimizer_honours_both),
        CASE(pruners_jobs_and_clients_exist_without_an_etag),
        CASE(a_job_is_judged_in_its_turn),
        CASE(an_inference_that_stores_honours_them),
        CASE(a_precondition_that_cannot_be_judged_is_refused),
        CASE(a_part_of_an_upload_does_not_replace_the_whole),
        CASE(a_refused_write_does_not_put_off_expiry),
        CASE(a_list_matches_if_one_of_its_items_does),
    };
    return run_cases(cases, NULL);
}
