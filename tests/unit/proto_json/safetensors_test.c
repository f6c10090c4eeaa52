#include "tests/unit/proto_json/fixtures.h"

#define ENTRY(name, dtype, shape, offsets)                                                         \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"
#define BYTES_AT(name, offsets) ENTRY(name, "U8", "[4]", offsets)

static received got;

static nd_status read_file(const char *header, uint64_t claimed, const char *data)
{
    nd_text body = {0};
    nd_text_append(&body, &claimed, sizeof claimed);
    nd_text_print(&body, "%s%s", header, data);
    const nd_status st = decode(ND_FORMAT_SAFETENSORS, &body, 3, &got);
    nd_text_free(&body);
    return st;
}

static nd_status read_header(const char *header, const char *data)
{
    return read_file(header, strlen(header), data);
}

static void tensors_come_in_the_order_of_their_bytes(void **state)
{
    (void)state;
    /* clang-format off */
    assert_ok(read_header("{" ENTRY("last", "BF16", "[1,2]", "[4,8]") ","
                          "\"__metadata__\":{\"format\":\"pt\"},"
                          ENTRY("empty", "F64", "[0,3]", "[4,4]") ","
                          ENTRY("scalar", "I32", "[]", "[0,4]") "}", "abcdefgh"));
    /* clang-format on */
    assert_int_equal(got.count, 3);
    assert_string_equal(got.tensors[0].name, "scalar");
    assert_spec(&got.tensors[0].spec, ND_I32, "[]");
    assert_string_equal(got.tensors[1].name, "empty");
    assert_spec(&got.tensors[2].spec, ND_BF16, "[1, 2]");
    assert_string_equal(got.metadata.data, "format=pt;");
    assert_bytes(&got.data, "abcdefgh", 8);

    assert_ok(read_header("{}      ", ""));
    assert_int_equal(got.count, 0);
}

static void unsigned_tensors_are_widened_among_others(void **state)
{
    (void)state;
    /* clang-format off */
    assert_ok(read_header("{" ENTRY("a", "U16", "[2]", "[0,4]") "," BYTES_AT("b", "[4,8]") ","
                          ENTRY("none", "U64", "[0]", "[8,8]") ","
                          ENTRY("c", "U32", "[]", "[8,12]") "}", "\xff\xffghijklmno\xff"));
    /* clang-format on */
    assert_spec(&got.tensors[0].spec, ND_I32, "[2]");
    assert_spec(&got.tensors[3].spec, ND_I64, "[]");
    assert_bytes(&got.data, "\xff\xff\0\0gh\0\0ijklmno\xff\0\0\0\0", 20);

    assert_fails(read_header("{" ENTRY("ids", "U64", "[1]", "[0,8]") "}", "ghijklm\xff"),
                 ND_BAD_ARGUMENT, "ids: element 0 is 184");
    assert_fails(read_header("{" ENTRY("a", "U16", "[2]", "[0,8]") "}", "abcdefgh"), ND_BAD_REQUEST,
                 "span 8 bytes, but U16 [2] takes 4");
}

static void faulty_headers_declare_nothing(void **state)
{
    (void)state;
    static const struct {
        const char *header;
        nd_code code;
        const char *words;
    } cases[] = {
        {"{" BYTES_AT("a", "[4,8]") "}", ND_BAD_REQUEST, "bytes 0 to 4 are a hole"},
        {"{" BYTES_AT("a", "[0,4]") "," BYTES_AT("b", "[3,7]") "}", ND_BAD_REQUEST, "overlap"},
        {"{" BYTES_AT("a", "[0,4]") "," BYTES_AT("b", "[0,4]") "}", ND_BAD_REQUEST, "overlap"},
        {"{" BYTES_AT("a", "[0,4]") "," BYTES_AT("a", "[4,8]") "}", ND_BAD_REQUEST, "duplicate"},
        {"{" BYTES_AT("a", "[0,4]") "}", ND_BAD_REQUEST, "trailing"},
        {"{" ENTRY("a", "F64", "[2]", "[0,16]") "}", ND_BAD_REQUEST, "truncated"},
        {"{" BYTES_AT("a", "[0,8]") "}", ND_BAD_REQUEST, "span 8 bytes, but U8 [4] takes 4"},
        {"{" BYTES_AT("a", "[4,0]") "}", ND_BAD_REQUEST, "begin <= end"},
        {"{" BYTES_AT("a", "[-4,0]") "}", ND_BAD_REQUEST, "begin <= end"},
        {"{" BYTES_AT("a", "[0]") "}", ND_BAD_REQUEST, "[begin, end]"},
        {"{" BYTES_AT("a", "[0,4,8]") "}", ND_BAD_REQUEST, "data_offsets of tensor \"a\""},
        {"{" BYTES_AT("a", "[0,18446744073709551620]") "}", ND_TOO_LARGE, "64 bits"},
        {"{" ENTRY("a", "F64", "[2305843009213693953]", "[0,8]") "}", ND_TOO_LARGE, "count"},
        {"{" ENTRY("a", "U8", "[-8]", "[0,8]") "}", ND_BAD_REQUEST, "negative"},
        {"{" ENTRY("a", "C64", "[1]", "[0,8]") "}", ND_BAD_ARGUMENT, "C64 is not supported"},
        {"{\"a\":{\"dtype\":\"U8\"}}", ND_BAD_REQUEST, "shape of tensor \"a\""},
        {"{\"a\":[1]}", ND_BAD_REQUEST, "not an object"},
        {"{\"__metadata__\":{\"step\":1}}", ND_BAD_REQUEST, "only strings"},
        {"[]", ND_BAD_REQUEST, "JSON object"},
        {"\xef\xbb\xbf{}", ND_BAD_REQUEST, "plain UTF-8"},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        assert_fails(read_header(cases[i].header, "abcdefgh"), cases[i].code, cases[i].words);
        assert_false(got.declared);
    }
    assert_fails(read_file("{}", 3, ""), ND_BAD_REQUEST, "inside its header");
    assert_fails(read_file("{}", UINT64_MAX, ""), ND_TOO_LARGE, "limit");
}

static void a_hundred_thousand_tensors_are_read(void **state)
{
    (void)state;
    enum { COUNT = 100000 };
    static char data[COUNT + 1];
    nd_text header = {0};
    memset(data, 'x', COUNT);
    for (int i = 0; i < COUNT; i++)
        nd_text_print(&header, "%c" ENTRY("t%d", "I8", "[]", "[%d,%d]"), i ? ',' : '{', i,
                      COUNT - i - 1, COUNT - i);
    nd_text_print(&header, "}");
    assert_ok(read_header(header.data, data));
    assert_int_equal(got.count, COUNT);
    assert_string_equal(got.tensors[0].name, "t99999");
    nd_text_free(&header);
}

static void written_files_are_aligned(void **state)
{
    (void)state;
    const nd_encoder_tensor tensors[] = {
        {"q\"", {ND_U8, {1, {3}}}, "abc"},
        {"half", {ND_F16}, "de"},
        {"wide", {ND_I64}, "fghijklm"},
    };
    nd_encoder *encoder = open_encoder();
    nd_encoder_add_safetensors(encoder, tensors, ND_COUNT(tensors),
                               (const char *[]){"numd", "{\"step\": 1}", "k", "", NULL});
    nd_text body = drain(encoder, 64);
    assert_ok(decode(ND_FORMAT_SAFETENSORS, &body, 64, &got));
    assert_int_equal((body.length - got.data.length) % 8, 0);
    assert_bytes(&got.data, "fghijklmdeabc", 13);
    assert_string_equal(got.tensors[2].name, "q\"");
    assert_string_equal(got.metadata.data, "numd={\"step\": 1};k=;");
    nd_text_free(&body);

    encoder = open_encoder();
    nd_encoder_add_safetensors(encoder, &(nd_encoder_tensor){"__metadata__"}, 1, NULL);
    assert_fails(nd_encoder_status(encoder), ND_NOT_ACCEPTABLE, "__metadata__");
    nd_encoder_close(encoder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_come_in_the_order_of_their_bytes),
        cmocka_unit_test(unsigned_tensors_are_widened_among_others),
        cmocka_unit_test(faulty_headers_declare_nothing),
        cmocka_unit_test(a_hundred_thousand_tensors_are_read),
        cmocka_unit_test(written_files_are_aligned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
