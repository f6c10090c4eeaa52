/* Moving a buffer in parts: ETag, Range and PATCH, and transfers that overlap other requests. */
#include "tests/api/harness/api.h"

static const char *etag(const char *name)
{
    return header(GET(buffer_path(name), .accept = MEDIA_RAW), "ETag");
}

static api_reply get_range(const char *range, const char *other_header)
{
    return GET("/v1/buffers/x", .accept = MEDIA_RAW,
               .headers = {text("Range: bytes=%s", range), other_header});
}

static api_body slice(api_tensor x, size_t first, size_t last)
{
    return bytes_after(first_bytes(raw(x), last + 1), first);
}

static void assert_range(const char *range, api_tensor x, size_t first, size_t last)
{
    const api_reply reply = assert_status(get_range(range, NULL), 206);
    assert_header(reply, "Content-Range", text("bytes %zu-%zu/%zu", first, last, x.bytes));
    assert_int_equal(reply.body.length, last - first + 1);
    assert_memory_equal(reply.body.data, slice(x, first, last).data, reply.body.length);
}

static void the_etag_changes_with_every_write_and_only_then(void)
{
    put_buffer("x", TENSOR(U8, "2", 1, 2));
    const char *seen[4] = {etag("x")};
    put_zeros("other", U8, "2");
    assert_string_equal(etag("x"), seen[0]);

    assert_status(PATCH("/v1/buffers/x?offset=0", raw(TENSOR(U8, "1", 3))), 200);
    seen[1] = etag("x");
    put_buffer("x", TENSOR(U8, "2", 4, 5));
    seen[2] = etag("x");
    assert_status(DELETE("/v1/buffers/x"), 204);
    put_buffer("x", TENSOR(U8, "2", 6, 7));
    seen[3] = etag("x");
    for (size_t i = 0; i < ND_COUNT(seen); i++)
        for (size_t j = 0; j < i; j++)
            assert_string_not_equal(seen[i], seen[j]);
}

static void a_range_is_any_run_of_bytes(void)
{
    const api_tensor x = random_tensor(F32, "5,5", 1);
    put_buffer("x", x);
    assert_range("3-9", x, 3, 9);
    assert_range("0-0", x, 0, 0);
    assert_range("90-", x, 90, 99);
    assert_range("-7", x, 93, 99);
    assert_range("-500", x, 0, 99);
    assert_range("50-5000", x, 50, 99);
    assert_header(get_range("0-3", NULL), "X-Numd-Shape", "5,5");
    assert_refused(get_range("100-", NULL), "bad_range");
    assert_refused(get_range("4294967296-4294967300", NULL), "bad_range");
    assert_same(tensor_of(GET("/v1/buffers/x", .headers = {"Range: bytes=0-3"})), x);
}

static void if_match_keeps_ranges_of_two_versions_apart(void)
{
    put_zeros("x", U8, "8");
    const char *condition = text("If-Match: %s", etag("x"));
    assert_header(assert_status(get_range("0-3", condition), 206), "ETag", etag("x"));
    assert_status(PATCH("/v1/buffers/x?offset=7", raw(TENSOR(U8, "1", 1))), 200);
    assert_refused(get_range("4-7", condition), "changed");
    assert_refused(GET("/v1/buffers/x", .accept = MEDIA_RAW, .headers = {condition}), "changed");
    assert_status(get_range("4-7", "If-Match: *"), 206);
}

static void head_gives_the_headers_of_get(void)
{
    put_zeros("x", F32, "2,3");
    const api_reply reply = assert_status(HEAD("/v1/buffers/x", .accept = MEDIA_RAW), 200);
    assert_header(reply, "Content-Length", "24");
    assert_header(reply, "X-Numd-Shape", "2,3");
    assert_header(reply, "ETag", etag("x"));
    assert_status(HEAD("/v1/buffers/ghost"), 404);
}

static void patch_overwrites_a_range(void)
{
    put_buffer("x", TENSOR(I16, "4", 1, 2, 3, 4));
    assert_json(assert_status(PATCH("/v1/buffers/x?offset=2", raw(TENSOR(I16, "2", 8, 9))), 200),
                "{'name': 'x', 'dtype': 'i16', 'shape': [4], 'bytes': 8}");
    assert_status(PATCH("/v1/buffers/x?offset=7", raw(TENSOR(U8, "1", 1)), .chunked = true), 200);
    assert_status(PATCH("/v1/buffers/x?offset=8", raw(zeros(U8, "0"))), 200);
    assert_same(get_buffer("x"), TENSOR(I16, "4", 1, 8, 9, 4 + 256));
}

/* curl sends a file, or what follows -d, as a form. */
static void a_patch_does_not_take_a_tensor_file_for_its_elements(void)
{
    const char *form = "application/x-www-form-urlencoded", *path = "/v1/buffers/x?offset=0";
    const api_tensor two = TENSOR(F64, "2", 1, 2);
    const api_body files[] = {json("[1.0, 2]"), json("{'dtype': 'f64', 'data': [1, 2]}"), npy(two),
                              SAFETENSORS({"x", two}), json("1.234567")};
    put_zeros("x", F64, "64");
    const api_holdings before = holdings();
    for (size_t i = 0; i < 2 * ND_COUNT(files); i++)
        assert_refused(PATCH(path, labelled(files[i / 2], form), .chunked = i % 2), "bad_request",
                       "takes raw bytes");
    assert_unchanged(before);

    assert_status(PATCH(path, labelled(files[2], "application/octet-stream")), 200);
    for (unsigned seed = 0; seed < 200; seed++)
        assert_status(PATCH(path, labelled(raw(noise(24, seed)), form)), 200);
    assert_status(PATCH(path, labelled(raw(TENSOR(U8, "1", '[')), form)), 200);
}

static void a_patch_that_does_not_fit_changes_nothing(void)
{
    put_zeros("x", U8, "8");
    const api_holdings before = holdings();
    const char *const *offsets = WORDS("5", "8", "9", "-1", "1.5", "start", "4294967296",
                                       "9223372036854775807", "18446744073709551614");
    for (; *offsets; offsets++) {
        const char *path = text("/v1/buffers/x?offset=%s", *offsets);
        assert_refused(PATCH(path, raw(noise(4, 2))), "bad_argument");
        assert_refused(PATCH(path, raw(noise(4, 2)), .chunked = true), "bad_argument");
    }
    assert_unchanged(before);
}

static void a_patch_is_judged_against_the_buffer_it_finds_at_its_end(void)
{
    put_zeros("x", U8, "1000");
    api_wire *patch = STALLED("PATCH", "/v1/buffers/x?offset=0", raw(noise(1000, 3)));
    assert_same(get_buffer("x"), zeros(U8, "1000"));
    put_zeros("x", U8, "10");
    assert_refused(wire_finish(patch), "bad_argument");
    assert_same(get_buffer("x"), zeros(U8, "10"));
}

static void several_connections_fill_one_buffer(void)
{
    const size_t part = test_small() ? 50001 : 5000001;
    api_wire *wires[4];
    const api_tensor x = noise(part * ND_COUNT(wires), 4);
    put_zeros("x", U8, x.shape);
    for (size_t i = 0; i < ND_COUNT(wires); i++)
        wires[i] = STALLED("PATCH", text("/v1/buffers/x?offset=%zu", i * part),
                           slice(x, i * part, (i + 1) * part - 1));
    for (size_t i = ND_COUNT(wires); i-- > 0;)
        assert_true(wire_send(wires[i], SIZE_MAX));
    for (size_t i = 0; i < ND_COUNT(wires); i++)
        assert_status(wire_reply(wires[i]), 200);
    assert_same(get_buffer("x"), x);
    assert_range(text("%zu-%zu", part - 1, 3 * part), x, part - 1, 3 * part);
}

static void large_tensors_stream_in_every_binary_format(void)
{
    this_case_is_large();
    const api_tensor x = noise(9 * ND_MIB + 3, 5), y = noise(4 * ND_MIB, 6);
    assert_status(PUT("/v1/buffers/x", npy(x), .chunked = true), 201);
    assert_same(tensor_of(GET("/v1/buffers/x", .accept = MEDIA_NPY)), x);

    assert_status(POST("/v1/buffers?prefix=m.", SAFETENSORS({"x", x}, {"y", y})), 200);
    const api_reply saved = GET("/v1/buffers?prefix=m.", .accept = MEDIA_SAFETENSORS);
    assert_same(output(saved, "x"), x);
    assert_same(output(saved, "y"), y);
}

/* Larger than the sockets and the daemon's chunks together, so most of it is yet to be read from
 * the device when the buffer changes. */
static api_tensor put_more_than_fits_in_flight(void)
{
    this_case_is_large();
    const api_tensor x = noise(32 * ND_MIB, 7);
    put_buffer("x", x);
    return x;
}

static void assert_download_outlasts(const char *method, api_request change, int status)
{
    const api_tensor x = put_more_than_fits_in_flight();
    api_wire *alone = UNANSWERED("GET", "/v1/buffers/x", .accept = MEDIA_RAW);
    api_wire *checkpoint = UNANSWERED("GET", "/v1/buffers", .accept = MEDIA_SAFETENSORS);
    const api_reply heads[] = {wire_reply_head(alone), wire_reply_head(checkpoint)};

    assert_status(http_send(method, change), status);
    put_buffer("takes any memory that was freed", noise(x.bytes, 8));
    assert_same(tensor_of(wire_reply_body(alone, heads[0])), x);
    assert_same(output(wire_reply_body(checkpoint, heads[1]), "x"), x);
}

static void a_download_stays_whole_while_the_buffer_is_patched(void)
{
    const api_tensor patch = noise(ND_MIB, 9);
    const char *path = text("/v1/buffers/x?offset=%zu", 31 * ND_MIB);
    assert_download_outlasts("PATCH", (api_request){path, raw(patch)}, 200);
    assert_same(read_raw(get_range(text("-%zu", patch.bytes), NULL).body, U8, patch.shape), patch);
}

static void a_download_stays_whole_while_the_buffer_is_replaced(void)
{
    const char *path = text("/v1/buffers/x?zeros=true&dtype=u8&shape=%zu", 32 * ND_MIB);
    assert_download_outlasts("PUT", (api_request){path}, 200);
}

static void a_download_stays_whole_while_the_buffer_is_deleted(void)
{
    assert_download_outlasts("DELETE", (api_request){"/v1/buffers/x"}, 204);
}

static void an_abandoned_download_lets_go_of_its_memory(void)
{
    put_more_than_fits_in_flight();
    api_wire *download = UNANSWERED("GET", "/v1/buffers/x", .accept = MEDIA_NPY);
    assert_status(wire_reply_head(download), 200);
    assert_status(DELETE("/v1/buffers/x"), 204);
    wire_close(download);
    eventually(memory_used() == 0);
}

int main(void)
{
    const api_case cases[] = {
        CASE(the_etag_changes_with_every_write_and_only_then),
        CASE(a_range_is_any_run_of_bytes),
        CASE(if_match_keeps_ranges_of_two_versions_apart),
        CASE(head_gives_the_headers_of_get),
        CASE(patch_overwrites_a_range),
        CASE(a_patch_does_not_take_a_tensor_file_for_its_elements),
        CASE(a_patch_that_does_not_fit_changes_nothing),
        CASE(a_patch_is_judged_against_the_buffer_it_finds_at_its_end),
        CASE(several_connections_fill_one_buffer),
        CASE(large_tensors_stream_in_every_binary_format),
        CASE(a_download_stays_whole_while_the_buffer_is_patched),
        CASE(a_download_stays_whole_while_the_buffer_is_replaced),
        CASE(a_download_stays_whole_while_the_buffer_is_deleted),
        CASE(an_abandoned_download_lets_go_of_its_memory),
    };
    return run_cases(cases, NULL);
}
