/* Buffers: making, naming, converting, copying, expiring and listing them, and checkpoints. */
#include "tests/api/harness/api.h"

static void a_buffer_is_created_replaced_and_deleted(void)
{
    assert_json(assert_status(PUT("/v1/buffers/x", json("[1, 2]")), 201),
                "{'name': 'x', 'dtype': 'f64', 'shape': [2], 'bytes': 16}");
    assert_status(PUT("/v1/buffers/x", npy(TENSOR(I16, "1,3", 4, 5, 6))), 200);
    assert_json(GET("/v1/buffers/x?view=info"),
                "{'name': 'x', 'dtype': 'i16', 'shape': [1, 3], 'bytes': 6}");
    assert_json(GET("/v1/buffers/x"), "{'dtype': 'i16', 'shape': [1, 3], 'data': [[4, 5, 6]]}");
    assert_status(DELETE("/v1/buffers/x"), 204);
    assert_refused(GET("/v1/buffers/x"), "not_found");
}

static void a_missing_buffer_is_named(void)
{
    assert_refused(GET("/v1/buffers/ghost"), "not_found", "ghost");
    assert_refused(GET("/v1/buffers/ghost?view=info"), "not_found", "ghost");
    assert_refused(DELETE("/v1/buffers/ghost"), "not_found", "ghost");
    assert_refused(PATCH("/v1/buffers/ghost?offset=0", raw(zeros(U8, "1"))), "not_found", "ghost");
    assert_refused(PUT("/v1/buffers/x", json("{'buffer': 'ghost'}")), "not_found", "ghost");
}

static void names_may_hold_nearly_anything(void)
{
    const char *const *names = WORDS("layer.0/attn.weight", "a b", "größe/重み/😀", "...", ".hidden",
                                     "q\"uote\\", "?&=#%", "a/__metadata__", repeated("n", 255));
    for (; *names; names++) {
        assert_string_equal(string_at(PUT(buffer_path(*names), json("[1]")), "name"), *names);
        assert_string_equal(buffer_names(), *names);
        assert_same(output(GET("/v1/buffers", .accept = MEDIA_SAFETENSORS), *names),
                    TENSOR(F64, "1", 1));
        assert_status(DELETE(buffer_path(*names)), 204);
    }
}

static void bad_names_are_refused(void)
{
    const char *const *names = WORDS("a//b", "/a", "a/", ".", "..", "a/./b", "a/../b", "a/%2E%2E",
                                     "__metadata__", "a%01", "a%0Ab", "a%7F", "%FF", "%C0%AF",
                                     "%ED%A0%80", repeated("n", 256), repeated("%C3%A9", 128));
    for (; *names; names++)
        assert_refused(PUT(text("/v1/buffers/%s", *names), json("[1]")), "bad_argument");
    for (names = WORDS("a%00b", "a%zz", "a%2", "a%"); *names; names++)
        assert_malformed(
            wire_reply(UNANSWERED("PUT", text("/v1/buffers/%s", *names), json("[1]"))));
    assert_malformed(wire_reply(UNANSWERED("GET", "/v1/buffers?prefix=a%00")));
    assert_string_equal(buffer_names(), "");
}

static void paths_and_queries_are_decoded_once_and_plus_is_literal(void)
{
    assert_json(PUT("/v1/buffers/a%2520b", json("[1]")), "{'name': 'a%%20b'}");
    assert_json(PUT("/v1/buffers/c+d/e%2Ff", json("[1]")), "{'name': 'c+d/e/f'}");
    assert_json(GET("/v1/buffers?prefix=c+d"), "{'buffers': [{'name': 'c+d/e/f'}]}");
    assert_json(GET("/v1/buffers?prefix=a%2520"), "{'buffers': [{'name': 'a%%20b'}]}");
}

static void zeros_need_a_shape_and_no_body(void)
{
    for (api_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        put_zeros("z", dtype, "3,5");
        assert_same(get_buffer("z"), zeros(dtype, "3,5"));
    }
    assert_refused(PUT("/v1/buffers/z?zeros=true&dtype=f32"), "bad_argument", "shape");
    assert_status(PUT("/v1/buffers/z?zeros=true&dtype=f32&shape=1", json("[1]")), 400);
    assert_status(PUT("/v1/buffers/z"), 400);
}

static void dtype_converts_between_any_two(void)
{
    for (api_dtype from = 0; from < DTYPE_COUNT; from++) {
        for (api_dtype to = 0; to < DTYPE_COUNT; to++) {
            const api_tensor x = converted(random_tensor(ND_MAX(from, to), "37", to), from);
            PUT(text("/v1/buffers/x?dtype=%s", dtypes[to].name), SAFETENSORS({"x", x}));
            assert_same(get_buffer("x"), converted(x, to));
        }
    }
}

static void narrowing_rounds_to_the_nearest_even(void)
{
    const api_tensor x = TENSOR(F64, "8", 0.1, 1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-8, 1 + 0x3p-8,
                                1e-300, -INFINITY, NAN);
    for (api_dtype to = F32; to <= BF16; to++) {
        const char *path = text("/v1/buffers/%s?dtype=%s", dtypes[to].name, dtypes[to].name);
        assert_status(PUT(path, npy(x)), 201);
        assert_close(get_buffer(dtypes[to].name), converted(x, to), 0);
        assert_status(PUT(path, json("%s", json_tensor(x))), 200);
        assert_close(get_buffer(dtypes[to].name), converted(x, to), 0);
    }
}

static void a_conversion_that_loses_more_than_rounding_is_refused(void)
{
    const struct {
        double value;
        const char *dtype;
    } losses[] = {{300, "u8"},     {-1, "u8"},   {128, "i8"},    {1.5, "i32"},  {NAN, "i32"},
                  {0x1p63, "i64"}, {1e5, "f16"}, {1e300, "f32"}, {1e39, "bf16"}};
    put_buffer("x", TENSOR(F32, "1", 1));
    const api_holdings before = holdings();
    for (size_t i = 0; i < ND_COUNT(losses); i++) {
        const char *path = text("/v1/buffers/x?dtype=%s", losses[i].dtype);
        const api_tensor x = TENSOR(F64, "2", 1, losses[i].value);
        assert_refused(PUT(path, npy(x)), "bad_argument", losses[i].dtype);
        assert_refused(PUT(path, json("%s", json_tensor(x))), "bad_argument", losses[i].dtype);
        assert_unchanged(before);
    }
}

static void if_none_match_makes_put_create_only(void)
{
    assert_status(PUT("/v1/buffers/x", json("[1]"), .headers = {"If-None-Match: *"}), 201);
    const api_holdings before = holdings();
    assert_refused(PUT("/v1/buffers/x", json("[2]"), .headers = {"If-None-Match: *"}), "exists");
    assert_unchanged(before);
}

static void of_two_create_only_uploads_the_first_to_end_wins(void)
{
    api_wire *slow = STALLED("PUT", "/v1/buffers/x", json("[1]"), .headers = {"If-None-Match: *"});
    assert_status(PUT("/v1/buffers/x", json("[2]"), .headers = {"If-None-Match: *"}), 201);
    assert_refused(wire_finish(slow), "exists");
    assert_same(get_buffer("x"), TENSOR(F64, "1", 2));
}

static void a_copy_goes_its_own_way(void)
{
    put_buffer("original", TENSOR(U8, "2", 1, 2));
    assert_status(PUT("/v1/buffers/copy", json("{'buffer': 'original'}")), 201);
    assert_status(PUT("/v1/buffers/wide?dtype=f32", json("{'buffer': 'original'}")), 201);
    assert_status(PATCH("/v1/buffers/copy?offset=0", raw(TENSOR(U8, "1", 8))), 200);
    assert_status(PATCH("/v1/buffers/original?offset=1", raw(TENSOR(U8, "1", 9))), 200);
    assert_same(get_buffer("original"), TENSOR(U8, "2", 1, 9));
    assert_same(get_buffer("copy"), TENSOR(U8, "2", 8, 2));
    assert_same(get_buffer("wide"), TENSOR(F32, "2", 1, 2));
}

static void move_renames_or_changes_nothing(void)
{
    const api_tensor x = TENSOR(I32, "2", 1, 300);
    const api_body source = json("{'buffer': 'draft'}");
    put_buffer("draft", x);
    put_zeros("final", F32, "9");

    const api_holdings before = holdings();
    assert_refused(PUT("/v1/buffers/final?move=true", source, .headers = {"If-None-Match: *"}),
                   "exists");
    assert_refused(PUT("/v1/buffers/final?move=true&dtype=u8", source), "bad_argument");
    assert_status(PUT("/v1/buffers/draft?move=true", source), 200);
    assert_unchanged(before);

    assert_status(PUT("/v1/buffers/final?move=true", source), 200);
    assert_string_equal(buffer_names(), "final");
    assert_same(get_buffer("final"), x);
}

/* "used" is made first, so unless reading it counts it expires no later than the rest. False if
 * this process itself was held up for so long that "used" had the right to go. */
static bool use_puts_expiry_off(void)
{
    double last_use = nd_now();
    PUT("/v1/buffers/used?ttl=1", json("[[4]]"));
    PUT("/v1/buffers/idle?ttl=1", json("[1]"));
    POST("/v1/buffers?ttl=1", SAFETENSORS({"loaded", zeros(F32, "2")}));
    POST("/v1/ops/cholesky?a=@used&store.factor=stored&ttl=1");
    const double deadline = nd_now() + patience();
    for (bool others_gone = false; !others_gone;) {
        pause_until(deadline, "idle buffers to expire");
        others_gone = !strcmp(buffer_names(), "lasting used");
        const double asked = nd_now();
        const api_reply reply = GET("/v1/buffers/used");
        if (reply.status == 404 && nd_now() - last_use >= 1) return false;
        assert_status(reply, 200);
        last_use = asked;
    }
    return true;
}

static void ttl_expires_what_goes_unused(void)
{
    assert_status(PUT("/v1/buffers/lasting?ttl=1", json("[1]")), 201);
    put_zeros("lasting", F32, "4");
    eventually(use_puts_expiry_off());
    assert_status(DELETE("/v1/buffers/lasting"), 204);
    eventually(memory_used() == 0);
    assert_refused(GET("/v1/buffers/used"), "not_found");
}

static void options_are_checked(void)
{
    const char *const *queries = WORDS("ttl=soon", "ttl=-1", "ttl=NaN", "dtype=f31", "zeros=maybe");
    for (; *queries; queries++)
        assert_refused(PUT(text("/v1/buffers/x?%s", *queries), json("[1]")), "bad_argument");
    assert_refused(PUT("/v1/buffers/x?dtpye=f32", json("[1]")), "bad_request", "dtpye", "dtype");
    assert_refused(GET("/v1/buffers?prefx=a"), "bad_request", "prefx", "prefix");
    put_zeros("x", F32, "1");
    assert_refused(GET("/v1/buffers/x?view=side"), "bad_argument", "view");
}

static void a_listing_goes_by_prefix(void)
{
    assert_json(GET("/v1/buffers"), "{'buffers': []}");
    for (const char *const *name = WORDS("m/b", "m", "other", "m/a"); *name; name++)
        put_zeros(*name, F16, "2,3");
    assert_string_equal(buffer_names(), "m m/a m/b other");
    assert_json(GET("/v1/buffers?prefix="), "{'buffers': [{}, {}, {}, {}]}");
    assert_json(GET("/v1/buffers?prefix=m/"), "{'buffers': [{}, {}]}");
    assert_json(GET("/v1/buffers?prefix=none"), "{'buffers': []}");
    assert_json(GET("/v1/buffers?prefix=ot"),
                "{'buffers': [{'name': 'other', 'dtype': 'f16', 'shape': [2, 3], 'bytes': 12}]}");
}

static void a_checkpoint_goes_in_and_out_under_a_prefix(void)
{
    const api_named model[] = {{"h.0.weight", random_tensor(BF16, "7,3", 1)},
                               {"mask", random_tensor(BOOL, "5", 2)},
                               {"empty", zeros(F32, "0,4")},
                               {"steps", TENSOR(I64, "", 12)},
                               {0}};
    put_zeros("unrelated", F32, "2");
    assert_json(assert_status(POST("/v1/buffers?prefix=gpt/", safetensors(model)), 200),
                "{'buffers': [{}, {}, {}, {}]}");
    const api_reply saved = GET("/v1/buffers?prefix=gpt/", .accept = MEDIA_SAFETENSORS);
    assert_int_equal(output_count(saved), 4);
    for (const api_named *each = model; each->name; each++) {
        assert_same(output(saved, each->name), each->tensor);
        assert_same(get_buffer(text("gpt/%s", each->name)), each->tensor);
    }
    assert_int_equal(output_count(GET("/v1/buffers?prefix=none", .accept = MEDIA_SAFETENSORS)), 0);
    assert_refused(GET("/v1/buffers", .accept = MEDIA_NPY), "not_acceptable");
}

static void a_checkpoint_takes_the_options_of_put(void)
{
    const api_tensor w = random_tensor(F32, "4,4", 3);
    assert_json(POST("/v1/buffers?dtype=bf16", SAFETENSORS({"w", w})),
                "{'buffers': [{'name': 'w', 'dtype': 'bf16', 'shape': [4, 4], 'bytes': 32}]}");
    assert_same(get_buffer("w"), converted(w, BF16));
}

static void a_checkpoint_is_stored_whole_or_not_at_all(void)
{
    const api_tensor fine = TENSOR(F32, "1", 1), large = TENSOR(F32, "1", 300);
    const api_body file = SAFETENSORS({"new", fine}, {"old", fine}, {"last", large});
    put_zeros("old", F32, "1");
    const api_holdings before = holdings();

    assert_refused(POST("/v1/buffers", file, .headers = {"If-None-Match: *"}), "exists", "old");
    assert_refused(POST("/v1/buffers?dtype=u8", file), "bad_argument");
    assert_refused(POST("/v1/buffers", first_bytes(file, file.length - 1)), "bad_request");
    assert_refused(POST("/v1/buffers", SAFETENSORS({"old", fine}, {"a//b", fine})), "bad_argument");
    assert_refused(POST(text("/v1/buffers?prefix=%s", repeated("p", 252)), file), "bad_argument");
    assert_status(POST("/v1/buffers", npy(fine)), 400);
    assert_status(PUT("/v1/buffers/old", file), 400);
    assert_unchanged(before);
}

int main(void)
{
    const api_case cases[] = {
        CASE(a_buffer_is_created_replaced_and_deleted),
        CASE(a_missing_buffer_is_named),
        CASE(names_may_hold_nearly_anything),
        CASE(bad_names_are_refused),
        CASE(paths_and_queries_are_decoded_once_and_plus_is_literal),
        CASE(zeros_need_a_shape_and_no_body),
        CASE(dtype_converts_between_any_two),
        CASE(narrowing_rounds_to_the_nearest_even),
        CASE(a_conversion_that_loses_more_than_rounding_is_refused),
        CASE(if_none_match_makes_put_create_only),
        CASE(of_two_create_only_uploads_the_first_to_end_wins),
        CASE(a_copy_goes_its_own_way),
        CASE(move_renames_or_changes_nothing),
        CASE(ttl_expires_what_goes_unused),
        CASE(options_are_checked),
        CASE(a_listing_goes_by_prefix),
        CASE(a_checkpoint_goes_in_and_out_under_a_prefix),
        CASE(a_checkpoint_takes_the_options_of_put),
        CASE(a_checkpoint_is_stored_whole_or_not_at_all),
    };
    return run_cases(cases, NULL);
}
