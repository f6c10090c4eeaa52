#include "tests/unit/proto_json/fixtures.h"

static received got;

static nd_status read_tensor(const char *text)
{
    return decode_json(text, strlen(text), &got);
}

#define assert_reads(text, dtype, shape, type, ...)                                                \
    do {                                                                                           \
        const type wanted_[] = {__VA_ARGS__};                                                      \
        assert_ok(read_tensor(text));                                                              \
        assert_spec(&got.tensors[0].spec, dtype, shape);                                           \
        assert_bytes(&got.data, wanted_, sizeof wanted_);                                          \
    } while (0)

static void every_form_is_read(void **state)
{
    (void)state;
    assert_reads(" [ [4 , 2]\n, [ 2,3 ] ] ", ND_F64, "[2, 2]", double, 4, 2, 2, 3);
    assert_reads("-2.5", ND_F64, "[]", double, -2.5);
    assert_reads("{\"data\": [[1], [2]]}", ND_F64, "[2, 1]", double, 1, 2);
    assert_reads("{\"shape\": [1, 2], \"data\": [1, 2]}", ND_F64, "[1, 2]", double, 1, 2);
    assert_reads("{\"data\": [0.1], \"dtype\": \"float32\", \"shape\": []}", ND_F32, "[]", float,
                 0.1f);
    assert_reads("{\"dtype\": \"bool\", \"data\": [true, 0, 1, false]}", ND_BOOL, "[4]", uint8_t, 1,
                 0, 1, 0);
    assert_reads("{\"dtype\": \"bool\", \"data\": true}", ND_BOOL, "[]", uint8_t, 1);
    assert_reads("{\"dtype\": \"f16\", \"data\": [1, 65504]}", ND_F16, "[2]", uint16_t, 0x3c00,
                 0x7bff);
    assert_reads("{\"dtype\": \"i64\", \"data\": [9007199254740993, -9223372036854775808]}", ND_I64,
                 "[2]", int64_t, 9007199254740993, INT64_MIN);
    assert_reads("{\"dtype\": \"i64\", \"data\": 9007199254740993}", ND_I64, "[]", int64_t,
                 9007199254740993);
}

static void words_and_negative_zero_are_numbers(void **state)
{
    (void)state;
    assert_reads("[\"NaN\", NaN, \"Infinity\", -Infinity, -0, -0.0]", ND_F64, "[6]", double, NAN,
                 NAN, INFINITY, -INFINITY, -0.0, -0.0);
    assert_reads("{\"data\": \"-Infinity\"}", ND_F64, "[]", double, -INFINITY);
    assert_reads("Infinity", ND_F64, "[]", double, INFINITY);
}

static void empty_data_fills_any_empty_shape(void **state)
{
    (void)state;
    assert_ok(read_tensor("[[], [ ]]"));
    assert_spec(&got.tensors[0].spec, ND_F64, "[2, 0]");
    assert_ok(read_tensor("{\"shape\": [2, 0, 3], \"data\": [[], []]}"));
    assert_spec(&got.tensors[0].spec, ND_F64, "[2, 0, 3]");
    assert_ok(read_tensor("{\"shape\": [2, 0, 3], \"data\": []}"));
    assert_spec(&got.tensors[0].spec, ND_F64, "[2, 0, 3]");
}

static void the_callers_dtype_is_only_a_default(void **state)
{
    (void)state;
    const char text[] = "[[1], {\"dtype\": \"i8\", \"data\": 1},"
                        " {\"buffer\": \"L\", \"dtype\": \"f32\", \"shape\": [2], \"bytes\": 8}]";
    nd_json json;
    nd_json_tensor tensor;
    assert_ok(parse_bytes(text, strlen(text), ND_DEFAULT_WIRE_LIMITS, &json));
    assert_ok(nd_json_tensor_describe(cJSON_GetArrayItem(json.root, 0), ND_F16, &tensor));
    assert_true(tensor.spec.dtype == ND_F16 && !tensor.typed && !tensor.buffer);
    assert_ok(nd_json_tensor_describe(cJSON_GetArrayItem(json.root, 1), ND_F16, &tensor));
    assert_true(tensor.spec.dtype == ND_I8 && tensor.typed);
    assert_ok(nd_json_tensor_describe(cJSON_GetArrayItem(json.root, 2), ND_F16, &tensor));
    assert_string_equal(tensor.buffer, "L");
    nd_json_free(&json);
}

static void faults_are_named_with_their_position(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        nd_code code;
        const char *words;
    } cases[] = {
        {"[[1, 2], [3]]", ND_BAD_ARGUMENT, "row [1] has length 1 where the first has 2"},
        {"[[[1], [2]], [[3], [4, 5]]]", ND_BAD_ARGUMENT, "row [1, 1] has length 2"},
        {"[[], [1]]", ND_BAD_ARGUMENT, "row [1] has length 1"},
        {"[[1], 2]", ND_BAD_ARGUMENT, "item [1] is a number"},
        {"[1, 2, [3]]", ND_BAD_ARGUMENT, "item [2] is a list"},
        {"[[], [[]]]", ND_BAD_ARGUMENT, "item [1, 0] is a list"},
        {"[[1, 2], [\"NaN\", null]]", ND_BAD_ARGUMENT, "item [1, 1] is null"},
        {"[1, \"2\"]", ND_BAD_ARGUMENT, "item [1] is a string"},
        {"[\"NaN\\\"\"]", ND_BAD_ARGUMENT, "item [0] is a string"},
        {"\"K\"", ND_BAD_ARGUMENT, "{\"buffer\": NAME}"},
        {"null", ND_BAD_ARGUMENT, "not null"},
        {"[[0, 0], [1e999, 0]]", ND_BAD_ARGUMENT, "item [1, 0]: 1e999 does not fit f64"},
        {"{\"dtype\": \"f32\", \"data\": [1e39]}", ND_BAD_ARGUMENT, "1e39 does not fit f32"},
        {"{\"dtype\": \"u8\", \"data\": [1, 256]}", ND_BAD_ARGUMENT, "item [1]: 256"},
        {"{\"dtype\": \"i32\", \"data\": [1.5]}", ND_BAD_ARGUMENT, "1.5 does not fit i32"},
        {"{\"dtype\": \"i64\", \"data\": [NaN]}", ND_BAD_ARGUMENT, "NaN does not fit i64"},
        {"{\"dtype\": \"bool\", \"data\": 2}", ND_BAD_ARGUMENT, "2 does not fit bool"},
        {"{\"dtype\": \"c64\", \"data\": 2}", ND_BAD_ARGUMENT, "c64"},
        {"{\"dtype\": 32, \"data\": 2}", ND_BAD_ARGUMENT, "must be a string"},
        {"{\"shape\": [2, 2], \"data\": [1, 2, 3]}", ND_BAD_ARGUMENT,
         "4 values, but \"data\" has 3"},
        {"{\"shape\": [2, 1], \"data\": [[1, 2]]}", ND_BAD_ARGUMENT, "nested as [1, 2]"},
        {"{\"shape\": [3, 0], \"data\": [[], []]}", ND_BAD_ARGUMENT, "nested as [2, 0]"},
        {"{\"shape\": 1, \"data\": [1]}", ND_BAD_ARGUMENT, "\"shape\": expected a list"},
        {"{\"buffer\": 1}", ND_BAD_ARGUMENT, "must be a string"},
        {"{\"dtyp\": \"f32\", \"data\": 1}", ND_BAD_REQUEST, "nearest valid one is \"dtype\""},
        {"{\"buffer\": \"K\", \"data\": 1}", ND_BAD_REQUEST, "not both"},
        {"{\"shape\": [1]}", ND_BAD_REQUEST, "needs \"data\""},
        {"[[[[[[[[[1]]]]]]]]]", ND_TOO_LARGE, "8 dimensions"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++)
        assert_fails(read_tensor(cases[i].text), cases[i].code, cases[i].words);
}

static void a_long_list_with_a_null_is_refused_before_it_becomes_nodes(void **state)
{
    (void)state;
    nd_text text = {0};
    for (int i = 0; i < 5000; i++)
        nd_text_print(&text, "%c0", i ? ',' : '[');
    nd_text_print(&text, ",null]");
    assert_fails(read_tensor(text.data), ND_BAD_ARGUMENT, "column 10002: null");
    nd_text_free(&text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_is_read),
        cmocka_unit_test(words_and_negative_zero_are_numbers),
        cmocka_unit_test(empty_data_fills_any_empty_shape),
        cmocka_unit_test(the_callers_dtype_is_only_a_default),
        cmocka_unit_test(faults_are_named_with_their_position),
        cmocka_unit_test(a_long_list_with_a_null_is_refused_before_it_becomes_nodes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
