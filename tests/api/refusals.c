/* Truncated, ragged, overflowing, cut-off and malformed requests: each gets its error as a reply,
 * changes nothing and leaks nothing. */
#include <sys/socket.h>

#include "tests/api/harness/api.h"

/* Gives the client something to lose, which is the buffer that the requests aim at. */
static api_holdings something_to_lose(void)
{
    put_buffer("x", noise(1000, 1));
    return holdings();
}

static void assert_all_refused(const char *code, const api_body *bodies)
{
    const api_holdings before = something_to_lose();
    for (size_t i = 0; bodies[i].data; i++) {
        assert_refused(PUT("/v1/buffers/x", bodies[i]), code);
        assert_refused(PUT("/v1/buffers/x", bodies[i], .chunked = true), code);
        assert_unchanged(before);
    }
}

#define assert_bodies_refused(code, ...)                                                           \
    assert_all_refused(code, (const api_body[]){__VA_ARGS__, {0}})

static api_body npy_claiming(const char *descr, const char *shape)
{
    return npy_file(1, text("{'descr': '%s', 'fortran_order': False, 'shape': (%s)}", descr, shape),
                    raw(zeros(U8, "8")));
}

static const char *entry(const char *name, const char *shape, const char *offsets)
{
    return text("'%s': {'dtype': 'F32', 'shape': [%s], 'data_offsets': [%s]}", name, shape,
                offsets);
}

static api_body safetensors_claiming(const char *entries)
{
    return safetensors_file(text("{%s}", entries), raw(zeros(U8, "8")));
}

static void a_body_truncated_anywhere_is_refused(void)
{
    const api_tensor a = identities("2,2");
    const api_body bodies[] = {json("%s", json_tensor(a)), npy(a), SAFETENSORS({"a", a})};
    const api_holdings before = something_to_lose();
    for (size_t i = 0; i < ND_COUNT(bodies); i++) {
        for (size_t length = 1; length < bodies[i].length; length++) {
            const api_body part = first_bytes(bodies[i], length);
            assert_refused(PUT("/v1/buffers/x", part, .chunked = length % 2), "bad_request");
            /* Unlabelled, the first byte or two of a header's length could be a JSON number. */
            assert_refused(
                POST("/v1/ops/cholesky?store.factor=x", length > 2 ? labelled(part, NULL) : part),
                "bad_request");
        }
        assert_unchanged(before);
    }
}

static void bytes_after_the_end_are_refused(void)
{
    const api_tensor x = zeros(F32, "2");
    assert_bodies_refused("bad_request", json("[1] [2]"), json("[1]]"), joined(npy(x), json("!")),
                          joined(SAFETENSORS({"x", x}), json("!")));
}

static void raw_bytes_must_match_their_shape(void)
{
    const api_holdings before = something_to_lose();
    for (const char *const *length = WORDS("0", "23", "25", "100000"); *length; length++)
        for (int chunked = 0; chunked < 2; chunked++)
            assert_refused(PUT("/v1/buffers/x?dtype=f32&shape=2,3", raw(zeros(U8, *length)),
                               .chunked = chunked),
                           "bad_request");
    for (const char *const *shape = WORDS("-6", "2,,3", "2x3", "1.5", "[2,3"); *shape; shape++)
        assert_status(PUT(text("/v1/buffers/x?dtype=f32&shape=%s", *shape), raw(zeros(F32, "6"))),
                      400);
    assert_unchanged(before);
}

static void what_is_not_json_is_refused(void)
{
    assert_bodies_refused(
        "bad_request", json("[1, 2,]"), json("[1 2]"), json("[,1]"), json("[01]"), json("[1.]"),
        json("[-.5]"), json("[0x10]"), json("[1e]"), json("[nan]"), json("{dtype: 'f32'}"),
        json("{'buffer': '\xff'}"), json("{'buffer': 'x\\uZZZZ'}"), json(" "),
        (api_body){MEDIA_JSON, "[1]\0[2]", 7}, labelled(npy(zeros(F32, "1")), MEDIA_JSON));
}

static void ragged_lists_are_refused(void)
{
    assert_bodies_refused("bad_argument", json("[[1, 2], [3]]"), json("[[1], [2, 3]]"),
                          json("[[1, 2], 3]"), json("[1, [2]]"), json("[[], [1]]"),
                          json("[[[1], [2]], [[3], []]]"), json("[[1, 2], [3], [4, 5, 6]]"));
}

static void json_that_is_no_tensor_is_refused(void)
{
    assert_bodies_refused(
        "bad_argument", json("[1, null]"), json("[1, 'two']"), json("[1, {}]"),
        json("{'dtype': 'f32', 'shape': [3], 'data': [1, 2]}"),
        json("{'dtype': 'f32', 'shape': [2, 3], 'data': [[1, 2], [3, 4], [5, 6]]}"),
        json("{'dtype': 'f32', 'shape': [-1], 'data': [1]}"),
        json("{'dtype': 'f32', 'shape': [1.5], 'data': [1]}"),
        json("{'dtype': 'f32', 'shape': [1000000000], 'data': [1]}"),
        json("{'dtype': 'c64', 'shape': [1], 'data': [1]}"),
        json("{'dtype': 'u8', 'shape': [1], 'data': [256]}"), json("{'buffer': 7}"));
    assert_refused(PUT("/v1/buffers/x", json("{'dtype': 'f32', 'shape': [1]}")), "bad_request",
                   "data");
}

static void a_malformed_npy_is_refused(void)
{
    const api_body eight = raw(zeros(U8, "8"));
    assert_bodies_refused(
        "bad_request", labelled(json("[1, 2, 3, 4, 5, 6]"), MEDIA_NPY),
        npy_file(9, "{'descr': '<f4', 'fortran_order': False, 'shape': (2,)}", eight),
        npy_file(1, "{'descr': '<f4', 'fortran_order': False}", eight),
        npy_file(1, "{'descr': '<f4', 'fortran_order': Maybe, 'shape': (2,)}", eight),
        npy_file(1, "{'descr': '<f4", eight), npy_claiming("<f4", "3,"), npy_claiming("<f4", "1,"));
}

static void dtypes_that_numd_lacks_are_named(void)
{
    assert_refused(PUT("/v1/buffers/x", npy_claiming("<c8", "1,")), "bad_argument", "c8");
    assert_refused(PUT("/v1/buffers/x", npy_claiming("|O", "1,")), "bad_argument");
    assert_refused(PUT("/v1/buffers/x", safetensors_claiming("'x': {'dtype': 'C64', 'shape': [1],"
                                                             " 'data_offsets': [0, 8]}")),
                   "bad_argument", "C64");
}

static void safetensors_entries_must_cover_the_data_exactly(void)
{
    const char *const *faults =
        WORDS(entry("x", "1", "4, 8"), entry("x", "1", "0, 4"), entry("x", "1", "0, 8"),
              entry("x", "3", "0, 12"), entry("x", "2", "8, 0"), entry("x", "2", "-4, 4"),
              text("%s, %s", entry("x", "2", "0, 8"), entry("y", "1", "4, 8")),
              text("%s, %s", entry("x", "1", "0, 4"), entry("x", "1", "4, 8")), "'x': 1", "'x': {");
    const api_holdings before = something_to_lose();
    for (; *faults; faults++)
        assert_refused(POST("/v1/buffers", safetensors_claiming(*faults)), "bad_request");
    assert_unchanged(before);
}

static void shapes_that_overflow_or_have_too_many_dimensions_are_too_large(void)
{
    const char *const *shapes = WORDS("4294967296,4294967296", "2147483648,2147483648",
                                      "3,2147483648,2147483648,2", "1,1,1,1,1,1,1,1,2");
    for (; *shapes; shapes++) {
        assert_bodies_refused("too_large", npy_claiming("<f4", *shapes),
                              safetensors_claiming(entry("x", *shapes, "0, 8")),
                              json("{'dtype': 'f32', 'shape': [%s], 'data': [1, 2]}", *shapes));
        const char *path = text("/v1/buffers/x?dtype=f32&shape=%s", *shapes);
        assert_refused(PUT(path, raw(zeros(F32, "2"))), "too_large");
        assert_refused(PUT(text("%s&zeros=true", path)), "too_large");
    }
}

static void headers_and_nesting_that_would_exhaust_the_host_are_too_large(void)
{
    assert_bodies_refused("too_large", json("[[[[[[[[[1]]]]]]]]]"),
                          json("%s", repeated("[", 100000)), json("%s", repeated("{'a':", 100000)),
                          (api_body){MEDIA_SAFETENSORS, "\xff\xff\xff\xff\xff\xff\xff\xff{}", 10});
}

/* It has no elements, but its text would be a trillion pairs of brackets. */
static void an_empty_tensor_can_be_too_large_for_json(void)
{
    put_zeros("x", F32, "1000000000000,0");
    assert_refused(GET("/v1/buffers/x"), "too_large");
    assert_status(GET("/v1/buffers/x", .accept = MEDIA_NPY), 200);
}

/* The daemon closes its own side only when it is done with the request. */
static void cut_off(api_wire *wire)
{
    shutdown(wire->socket, SHUT_WR);
    const api_reply reply = wire_reply(wire);
    if (reply.status) assert_status(reply, 400);
    wire_close(wire);
}

static void a_request_that_is_cut_off_changes_nothing(void)
{
    const api_tensor a = identities(test_small() ? "10,32,32" : "1200,32,32");
    const api_holdings before = something_to_lose();
    cut_off(STALLED("PUT", "/v1/buffers/x", npy(a)));
    cut_off(STALLED("PUT", text("/v1/buffers/x?%s", raw_query(a)), raw(a)));
    cut_off(STALLED("PUT", "/v1/buffers/x", json("[1, 2]      ")));
    cut_off(STALLED("PATCH", "/v1/buffers/x?offset=0", raw(noise(1000, 2))));
    cut_off(STALLED("POST", "/v1/buffers", SAFETENSORS({"x", zeros(U8, "1")}, {"a", a})));
    cut_off(STALLED("POST", "/v1/ops/cholesky?store.factor=x", npy(a)));
    assert_unchanged(before);

    api_wire *unterminated = HEAD_ONLY("PUT", "/v1/buffers/x", json("[1]"), .chunked = true);
    wire_write(unterminated, "3\r\n[1]\r\n");
    cut_off(unterminated);

    api_wire *reset = STALLED("PUT", "/v1/buffers/x", npy(a));
    setsockopt(reset->socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    wire_close(reset);
    assert_unchanged(before);
}

static api_reply announce(const char *path, uint64_t length, const char *other_header)
{
    const char *announced = text("Content-Length: %ju", (uintmax_t)length);
    return wire_reply(HEAD_ONLY("PUT", path, .headers = {announced, other_header}));
}

static void what_the_headers_decide_is_answered_without_the_body(void)
{
    const char *as_raw = "Content-Type: " MEDIA_RAW, *as_json = "Content-Type: " MEDIA_JSON;
    assert_refused(announce("/v1/buffers/x", 65 * ND_GIB, as_raw), "too_large");
    assert_refused(announce("/v1/buffers/x", ND_GIB, as_json), "too_large");
    assert_refused(announce("/v1/nowhere", ND_GIB, as_raw), "not_found");
    assert_refused(announce("/v1/buffers/a//b", ND_GIB, as_raw), "bad_argument");
    assert_refused(announce("/v1/buffers/x?dtype=u8&shape=5", ND_GIB, as_raw), "bad_request");
    assert_refused(announce("/v1/buffers/x?tll=5", ND_GIB, as_raw), "bad_request");
    assert_refused(announce("/v1/buffers/x", ND_GIB, "X-Numd-Instance: gone"), "restarted");
    assert_refused(announce("/v1/nowhere", 3, "Expect: 100-continue"), "not_found");
}

/* As Python's http.client does: no Expect, and no look at the reply until all is sent. */
static void a_caller_that_keeps_sending_still_gets_its_refusal(void)
{
    const api_body large = raw(noise((test_small() ? 2 : 48) * ND_MIB, 3));
    const api_holdings before = something_to_lose();
    assert_refused(wire_finish(HEAD_ONLY("PUT", "/v1/nowhere", large)), "not_found");
    assert_refused(wire_finish(HEAD_ONLY("PUT", "/v1/buffers/x?dtype=u8&shape=5", large)),
                   "bad_request");
    assert_refused(wire_finish(HEAD_ONLY("PUT", "/v1/buffers/x", labelled(large, MEDIA_NPY))),
                   "bad_request");
    assert_unchanged(before);
}

static void content_length_beside_chunked_is_refused(void)
{
    api_wire *wire =
        HEAD_ONLY("PUT", "/v1/buffers/x", .chunked = true, .headers = {"Content-Length: 13"});
    wire_write(wire, "3\r\n[1]\r\n0\r\n\r\n");
    assert_status(wire_reply(wire), 400);
    assert_string_equal(buffer_names(), "");
}

/* These never reach numd's own code, so the reply may be HTML, or none. */
static void broken_http_does_no_harm(void)
{
    const api_holdings before = something_to_lose();
    const char *put = text("PUT /v1/buffers/x HTTP/1.1\r\nHost: localhost\r\nX-Numd-Client: %s\r\n",
                           current_client());
    const char *const *requests =
        WORDS("\x16\x03\x01 no request at all\r\n\r\n", text("%sContent-Length: many\r\n\r\n", put),
              text("%sContent-Length: 99999999999999999999999\r\n\r\n", put),
              text("%sTransfer-Encoding: chunked\r\n\r\n3\r\n[1]\r\nzz\r\n\r\n", put),
              text("%sX-Padding: %s\r\n\r\n", put, repeated("p", ND_MIB)));
    for (; *requests; requests++) {
        api_wire *wire = wire_open();
        wire_write(wire, *requests);
        const int status = wire_reply_head(wire).status;
        if (status) assert_in_range(status, 400, 505);
        wire_close(wire);
        assert_unchanged(before);
    }
}

static void doubtful_framing_is_refused(void)
{
    const api_holdings before = something_to_lose();
    for (const char *const *framing =
             WORDS("Content-Length: 3\r\nContent-Length: 4", "Transfer-Encoding: gzip, chunked");
         *framing; framing++) {
        api_wire *wire = wire_open();
        wire_write(wire, text("PUT /v1/buffers/x HTTP/1.1\r\nHost: numd\r\nX-Numd-Client: %s\r\n"
                              "%s\r\n\r\n[1] ",
                              current_client(), *framing));
        assert_malformed(wire_reply(wire));
    }
    assert_refused(PUT("/v1/buffers/y?shape=5", json("{\"buffer\": \"x\"}")), "bad_argument");
    assert_unchanged(before);
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_body_truncated_anywhere_is_refused),
        CASE(bytes_after_the_end_are_refused),
        CASE(raw_bytes_must_match_their_shape),
        CASE(what_is_not_json_is_refused),
        CASE(doubtful_framing_is_refused),
        CASE(ragged_lists_are_refused),
        CASE(json_that_is_no_tensor_is_refused),
        CASE(a_malformed_npy_is_refused),
        CASE(dtypes_that_numd_lacks_are_named),
        CASE(safetensors_entries_must_cover_the_data_exactly),
        CASE(shapes_that_overflow_or_have_too_many_dimensions_are_too_large),
        CASE(headers_and_nesting_that_would_exhaust_the_host_are_too_large),
        CASE(an_empty_tensor_can_be_too_large_for_json),
        CASE(a_request_that_is_cut_off_changes_nothing),
        CASE(what_the_headers_decide_is_answered_without_the_body),
        CASE(a_caller_that_keeps_sending_still_gets_its_refusal),
        CASE(content_length_beside_chunked_is_refused),
        CASE(broken_http_does_no_harm),
    };
    return run_cases(cases, NULL);
}
