/* What all ops share: the table, the ways to pass inputs and arguments, and store. */
#include "tests/api/harness/api.h"

#define A "[[4, 2], [2, 10]]"

static api_tensor matrix(api_dtype dtype)
{
    return TENSOR(dtype, "2,2", 4, 2, 2, 10);
}

static void assert_is_factor(api_tensor got, api_dtype dtype)
{
    assert_computed(got, dtype, TENSOR(F64, "2,2", 2, 0, 1, 3));
}

/* The names in one of an op's lists, with a space between them. */
static const char *listed(api_reply table, const char *op, const char *list)
{
    int row = 0;
    while (strcmp(string_at(table, text("ops.%d.name", row)), op))
        row++;
    const char *names = "", *path = text("ops.%d.%s", row, list);
    for (int i = 0; i < cJSON_GetArraySize(json_at(table, path)); i++)
        names = text("%s%s%s", names, i ? " " : "", string_at(table, text("%s.%d.name", path, i)));
    return names;
}

static void the_table_describes_each_op(void)
{
    const struct {
        const char *name, *inputs, *arguments, *outputs;
    } ops[] = {
        {"cholesky", "a", "upper check jitter tries precision", "factor info jitter"},
        {"cholesky_solve", "factor b", "upper check", "x"},
        {"spd_solve", "a b", "upper check jitter tries precision", "x info jitter"},
        {"triangular_solve", "factor b", "upper check transpose", "x"},
        {"cholesky_inverse", "factor", "upper check", "inverse"},
        {"cholesky_logdet", "factor", "upper check", "logdet"},
    };
    const api_reply table = assert_status(GET("/v1/ops"), 200);
    for (size_t i = 0; i < ND_COUNT(ops); i++) {
        assert_string_equal(listed(table, ops[i].name, "inputs"), ops[i].inputs);
        assert_string_equal(listed(table, ops[i].name, "arguments"), ops[i].arguments);
        assert_string_equal(listed(table, ops[i].name, "outputs"), ops[i].outputs);
    }
}

static void a_json_call_gives_every_output(void)
{
    const api_reply reply = POST("/v1/ops/cholesky", json("{'a': [[4, 2], [2, 3]]}"));
    assert_json(reply, "{'info': {'dtype': 'i32', 'shape': [], 'data': 0}}");
    assert_close(output(reply, "factor"), TENSOR(F64, "2,2", 2, 0, 1, M_SQRT2), 1e-15);
    assert_false(has_json(reply, "jitter"));
}

static void an_input_may_come_in_any_way(void)
{
    const api_tensor a = matrix(F32);
    put_buffer("my/K", a);
    const api_request ways[] = {
        {"", json("{'a': %s}", json_tensor(a))},
        {"", json("{'a': {'buffer': 'my/K'}}")},
        {"", json("%s", json_tensor(a))},
        {"", npy(a)},
        {"", SAFETENSORS({"a", a})},
        {"?dtype=f32", json("{'a': " A "}")},
        {"?dtype=f32", json(A)},
        {"?dtype=f32&shape=2,2", raw(a)},
        {"?a=@my/K"},
        {"?a=%40my%2FK", json("{}")},
    };
    for (size_t i = 0; i < ND_COUNT(ways); i++) {
        const char *path = text("/v1/ops/cholesky%s", ways[i].path);
        assert_is_factor(output(POST(path, ways[i].body, MEDIA_JSON), "factor"), F32);
    }
    assert_same(get_buffer("my/K"), a);
}

static void a_one_tensor_body_is_the_first_input_not_given_otherwise(void)
{
    const api_tensor factor = TENSOR(F64, "2,2", 2, 0, 1, 3), b = TENSOR(F64, "2", 8, 22);
    const api_tensor x = TENSOR(F64, "2", 1, 2);
    put_buffer("L", factor);
    put_buffer("b", b);
    assert_computed(tensor_of(POST("/v1/ops/cholesky_solve?factor=@L", npy(b))), F64, x);
    assert_computed(tensor_of(POST("/v1/ops/cholesky_solve?b=@b", npy(factor))), F64, x);
    assert_status(POST("/v1/ops/cholesky_solve?factor=@L&b=@b", npy(b)), 400);
}

static void a_safetensors_reply_has_every_output_and_others_the_first(void)
{
    const api_reply all = POST("/v1/ops/cholesky", json("{'a': " A "}"), MEDIA_SAFETENSORS);
    assert_int_equal(output_count(all), 2);
    assert_is_factor(output(all, "factor"), F64);
    assert_same(output(all, "info"), zeros(I32, ""));
    assert_is_factor(tensor_of(POST("/v1/ops/cholesky", json("{'a': " A "}"), MEDIA_NPY)), F64);
    assert_is_factor(tensor_of(POST("/v1/ops/cholesky", json("{'a': " A "}"), MEDIA_RAW)), F64);
}

static void arguments_may_be_in_the_body_or_the_query(void)
{
    const api_body plain = json("{'a': " A "}"), upper = json("{'upper': true, 'a': " A "}");
    assert_is_factor(transposed(output(POST("/v1/ops/cholesky", upper), "factor")), F64);
    assert_is_factor(transposed(output(POST("/v1/ops/cholesky?upper=true", plain), "factor")), F64);
    assert_is_factor(output(POST("/v1/ops/cholesky?upper=false&precision=full", plain), "factor"),
                     F64);
}

static void store_keeps_outputs_as_buffers(void)
{
    const api_reply reply =
        POST("/v1/ops/cholesky", json("{'a': " A ", 'store': {'factor': 'L'}}"));
    assert_json(reply, "{'factor': {'buffer': 'L', 'dtype': 'f64', 'shape': [2, 2]},"
                       " 'info': {'data': 0}}");
    assert_false(has_json(reply, "factor.data"));
    assert_is_factor(get_buffer("L"), F64);
    assert_string_equal(buffer_names(), "L");
}

static void a_stored_first_output_makes_the_reply_json(void)
{
    const api_body a = npy(matrix(F32));
    assert_json(POST("/v1/ops/cholesky?store.factor=L", a), "{'factor': {'buffer': 'L'}}");
    assert_is_factor(tensor_of(assert_media(POST("/v1/ops/cholesky?store.info=I", a), MEDIA_NPY)),
                     F32);
    assert_same(get_buffer("I"), zeros(I32, ""));
    assert_same(output(POST("/v1/ops/cholesky?store.factor=L", a, MEDIA_SAFETENSORS), "info"),
                zeros(I32, ""));
}

static void an_output_may_replace_an_input(void)
{
    put_buffer("K", matrix(F32));
    assert_status(POST("/v1/ops/cholesky?a=@K&store.factor=K"), 200);
    assert_is_factor(get_buffer("K"), F32);
}

static void a_call_that_fails_stores_nothing(void)
{
    put_buffer("L", matrix(F64));
    const api_holdings before = holdings();
    const api_body good = json("{'a': " A "}"), bad = json("{'a': [[-1]]}");
    assert_refused(POST("/v1/ops/cholesky?store.factor=L&store.info=I", bad),
                   "not_positive_definite");
    assert_refused(POST("/v1/ops/cholesky?store.factor=L&store.info=a//b", good), "bad_argument");
    assert_refused(POST("/v1/ops/cholesky?store.factor=L&store.info=L", good), "bad_argument");
    assert_refused(POST("/v1/ops/cholesky?store=L", good), "bad_request", "store.factor=NAME");
    assert_refused(POST("/v1/ops/cholesky?store.factor=L", good, "image/png"), "not_acceptable");
    assert_refused(POST("/v1/ops/cholesky?store.factor=L&a=@ghost"), "not_found", "ghost");
    assert_unchanged(before);
}

static void an_unknown_key_is_named_with_the_nearest_valid_one(void)
{
    const struct {
        const char *query;
        api_body body;
        const char *unknown, *nearest;
    } slips[] = {
        {"", json("{'a': " A ", 'uper': true}"), "uper", "upper"},
        {"", json("{'a': " A ", 'Check': true}"), "Check", "check"},
        {"", json("{'a': " A ", 'stor': {}}"), "stor", "store"},
        {"", json("{'a': " A ", 'store': {'facter': 'L'}}"), "facter", "factor"},
        {"", json("{'a': {'dtype': 'f32', 'shap': [1, 1], 'data': [1]}}"), "shap", "shape"},
        {"?jiter=1", npy(matrix(F32)), "jiter", "jitter"},
        {"?store.inf=I", npy(matrix(F32)), "inf", "info"},
    };
    for (size_t i = 0; i < ND_COUNT(slips); i++)
        assert_refused(POST(text("/v1/ops/cholesky%s", slips[i].query), slips[i].body),
                       "bad_request", slips[i].unknown, slips[i].nearest);
    assert_refused(POST("/v1/ops/cholesky_logdet", SAFETENSORS({"facter", matrix(F32)})),
                   "bad_request", "facter", "factor");
    assert_refused(POST("/v1/ops/choleski", json("{}")), "not_found", "choleski", "cholesky");
}

static void a_wrong_value_is_refused_by_name(void)
{
    const char *const wrong[][2] = {
        {"upper", "7"},    {"check", "[true]"},    {"jitter", "-1"},   {"jitter", "true"},
        {"jitter", "NaN"}, {"jitter", "Infinity"}, {"tries", "11"},    {"tries", "-1"},
        {"tries", "2.5"},  {"tries", "1e30"},      {"precision", "3"},
    };
    for (size_t i = 0; i < ND_COUNT(wrong); i++) {
        const char *key = wrong[i][0], *value = wrong[i][1];
        assert_refused(POST("/v1/ops/cholesky", json("{'a': " A ", '%s': %s}", key, value)),
                       "bad_argument", key);
        assert_refused(POST(text("/v1/ops/cholesky?%s=%s", key, value), npy(matrix(F32))),
                       "bad_argument", key);
    }
    assert_refused(POST("/v1/ops/cholesky?precision=best", json(A)), "bad_argument", "precision",
                   "best");
    assert_refused(POST("/v1/ops/cholesky", json("{'a': 'text'}")), "bad_argument");
    assert_refused(POST("/v1/ops/cholesky", json("{'a': " A ", 'store': 'L'}")), "bad_argument");
}

static void a_missing_input_is_named(void)
{
    assert_refused(POST("/v1/ops/cholesky_logdet"), "bad_argument", "factor");
    assert_refused(POST("/v1/ops/cholesky_solve", json("{'b': [1]}")), "bad_argument", "factor");
}

static void a_key_given_twice_is_refused(void)
{
    put_buffer("K", matrix(F64));
    assert_status(POST("/v1/ops/cholesky", json("{'a': " A ", 'a': [[1]]}")), 400);
    assert_status(POST("/v1/ops/cholesky?a=@K", json("{'a': [[1]]}")), 400);
    assert_status(POST("/v1/ops/cholesky?a=@K&upper=true&upper=false"), 400);
}

static double duration(const char *timing, const char *phase)
{
    const char *label = text("%s;dur=", phase);
    assert_contains(timing, label);
    return strtod(strstr(timing, label) + strlen(label), NULL);
}

static void replies_say_where_the_time_went(void)
{
    const double start = nd_now();
    const char *timing = header(POST("/v1/ops/cholesky", npy(matrix(F32))), "Server-Timing");
    const double queue = duration(timing, "queue"), device = duration(timing, "device");
    assert_true(queue >= 0 && device >= 0);
    assert_at_most(queue + device, 1000 * (nd_now() - start));
}

int main(void)
{
    const api_case cases[] = {
        CASE(the_table_describes_each_op),
        CASE(a_json_call_gives_every_output),
        CASE(an_input_may_come_in_any_way),
        CASE(a_one_tensor_body_is_the_first_input_not_given_otherwise),
        CASE(a_safetensors_reply_has_every_output_and_others_the_first),
        CASE(arguments_may_be_in_the_body_or_the_query),
        CASE(store_keeps_outputs_as_buffers),
        CASE(a_stored_first_output_makes_the_reply_json),
        CASE(an_output_may_replace_an_input),
        CASE(a_call_that_fails_stores_nothing),
        CASE(an_unknown_key_is_named_with_the_nearest_valid_one),
        CASE(a_wrong_value_is_refused_by_name),
        CASE(a_missing_input_is_named),
        CASE(a_key_given_twice_is_refused),
        CASE(replies_say_where_the_time_went),
    };
    return run_cases(cases, NULL);
}
