#include <stdio.h>

#include "tests/unit/proto_json/fixtures.h"

static received got;
static nd_text body;

static void make_file(int version, const char *dict, const void *data, size_t length)
{
    const uint32_t dict_length = (uint32_t)strlen(dict);
    nd_text_free(&body);
    nd_text_print(&body, "\x93NUMPY%c%c", version, 0);
    nd_text_append(&body, &dict_length, version == 1 ? 2 : 4);
    nd_text_append(&body, dict, dict_length);
    nd_text_append(&body, data, length);
}

/* With 12 bytes of data. */
static nd_status read_dict(int version, const char *dict)
{
    make_file(version, dict, "abcdefghijkl", 12);
    return decode(ND_FORMAT_NPY, &body, 5, &got);
}

static nd_status read_fields(const char *descr, const char *shape)
{
    char dict[200];
    snprintf(dict, sizeof dict, "{'descr': %s, 'fortran_order': False, 'shape': %s, } \n", descr,
             shape);
    return read_dict(1, dict);
}

static void any_version_and_spelling_is_read(void **state)
{
    (void)state;
    for (int version = 1; version <= 3; version++) {
        assert_ok(
            read_dict(version, "{\"shape\":(2L,3L,),u'fortran_order' : True,'descr':\"=i2\"}"));
        assert_spec(&got.tensors[0].spec, ND_I16, "[2, 3]");
        assert_true(got.count == 1 && got.tensors[0].column_major && !got.tensors[0].name);
        assert_bytes(&got.data, "abcdefghijkl", 12);
    }
    assert_ok(read_fields("'|b1'", "(12,)"));
    assert_spec(&got.tensors[0].spec, ND_BOOL, "[12]");
    assert_false(got.tensors[0].column_major);
    assert_fails(read_dict(4, "{}"), ND_BAD_REQUEST, "version 4.0");
}

static void big_endian_elements_are_swapped_across_pieces(void **state)
{
    (void)state;
    enum { BYTES = 40000 };
    static uint8_t big[BYTES], little[BYTES];
    static const size_t pieces[] = {1, 3, 7, 16383, 16385, 100000};
    for (size_t size = 1; size <= 8; size *= 2) {
        for (size_t i = 0; i < BYTES; i++)
            big[i] = little[i ^ (size - 1)] = (uint8_t)(i % 251);
        char dict[100];
        snprintf(dict, sizeof dict, "{'descr':'>i%zu','fortran_order':False,'shape':(%zu,)}", size,
                 BYTES / size);
        make_file(1, dict, big, BYTES);
        for (size_t i = 0; i < ND_COUNT(pieces); i++) {
            assert_ok(decode(ND_FORMAT_NPY, &body, pieces[i], &got));
            assert_bytes(&got.data, little, BYTES);
        }
    }
}

static void unsigned_elements_are_widened_across_pieces(void **state)
{
    (void)state;
    enum { COUNT = 9000 };
    static uint8_t narrow[8 * COUNT], wide[8 * COUNT];
    static const size_t pieces[] = {1, 7, 8191, 8193, 100000};
    for (size_t round = 0; round < 6; round++) {
        const size_t size = 2u << round / 2, wide_size = size == 2 ? 4 : 8;
        const bool big_endian = round % 2;
        const uint64_t largest = size == 8 ? INT64_MAX : (1ull << 8 * size) - 1;
        for (size_t i = 0; i < COUNT; i++) {
            const uint64_t value = (largest - i * 0x9e3779b97f4a7c15) & largest;
            memcpy(wide + i * wide_size, &value, wide_size);
            for (size_t byte = 0; byte < size; byte++)
                narrow[i * size + (big_endian ? size - 1 - byte : byte)] = value >> 8 * byte;
        }
        char dict[100];
        snprintf(dict, sizeof dict, "{'descr':'%cu%zu','fortran_order':False,'shape':(%d,)}",
                 "<>"[big_endian], size, COUNT);
        make_file(1, dict, narrow, COUNT * size);
        for (size_t i = 0; i < ND_COUNT(pieces); i++) {
            assert_ok(decode(ND_FORMAT_NPY, &body, pieces[i], &got));
            assert_spec(&got.tensors[0].spec, size == 2 ? ND_I32 : ND_I64, "[9000]");
            assert_bytes(&got.data, wide, COUNT * wide_size);
        }
    }
    memcpy(body.data + body.length - 8, "\x80\0\0\0\0\0\0", 8);
    for (size_t i = 0; i < ND_COUNT(pieces); i++)
        assert_fails(decode(ND_FORMAT_NPY, &body, pieces[i], &got), ND_BAD_ARGUMENT,
                     "element 8999 is 9223372036854775808");
}

static void unsupported_dtypes_get_a_remedy(void **state)
{
    (void)state;
    assert_fails(read_fields("'<c8'", "()"), ND_BAD_ARGUMENT, "'<c8' (complex)");
    assert_fails(read_fields("'|O'", "()"), ND_BAD_ARGUMENT, "astype(float)");
    assert_fails(read_fields("'<V2'", "()"), ND_BAD_ARGUMENT, "bf16 as safetensors");
    assert_fails(read_fields("'<U3'", "()"), ND_BAD_ARGUMENT, "'<U3'");
    assert_fails(read_fields("[('x', '<f4')]", "()"), ND_BAD_ARGUMENT, "structured");
}

static void malformed_headers_are_refused(void **state)
{
    (void)state;
    assert_fails(read_dict(1, ""), ND_BAD_REQUEST, "empty");
    assert_fails(read_dict(1, "{'descr': '<f4', 'shape': (3,)}"), ND_BAD_REQUEST,
                 "'fortran_order'");
    assert_fails(read_dict(1, "{'shape': (), 'shape': ()}"), ND_BAD_REQUEST, "duplicate");
    assert_fails(read_dict(1, "{'size': 3}"), ND_BAD_REQUEST, "unknown key 'size'");
    assert_fails(read_dict(1, "{'descr"), ND_BAD_REQUEST, "quoted string");
    assert_fails(read_fields("'<f4'", "(3,)} {"), ND_BAD_REQUEST, "padding");
    assert_fails(read_fields("'<f4'", "(-3,)"), ND_BAD_REQUEST, "a dimension");
    assert_fails(read_fields("'<f4'", "(1 3)"), ND_BAD_REQUEST, "`,`");
    assert_fails(read_fields("'<f4'", "(99999999999999999999,)"), ND_TOO_LARGE, "count");
    assert_fails(read_fields("'<f4'", "(4294967296, 4294967296)"), ND_TOO_LARGE, "count");
    assert_fails(read_fields("'<f4'", "(1,1,1,1,1,1,1,1,3)"), ND_TOO_LARGE, "dimensions");
    body.data[1] = 'X';
    assert_fails(decode(ND_FORMAT_NPY, &body, 1, &got), ND_BAD_REQUEST, "not a .npy");
}

static void a_wrong_length_is_refused_before_anything_is_declared(void **state)
{
    (void)state;
    assert_fails(read_fields("'<f4'", "(4,)"), ND_BAD_REQUEST, "16 bytes of data, but 12");
    assert_false(got.declared);
    assert_fails(read_fields("'<f4'", "(2,)"), ND_BAD_REQUEST, "trailing");
    assert_false(got.declared);

    const nd_decoder_options raw = {
        .format = ND_FORMAT_RAW, .raw_spec = {ND_F32, {2, {2, 3}}}, .length = 20};
    assert_fails(decode_with(raw, &body, 1, &got), ND_BAD_REQUEST,
                 "20 bytes, but f32 [2, 3] takes 24");
    assert_false(got.declared);
}

static nd_status accept_tensors(void *context, const nd_wire_tensor *tensors, size_t count,
                                const cJSON *metadata)
{
    (void)context, (void)tensors, (void)count, (void)metadata;
    return nd_ok();
}

static nd_status refuse_bytes(void *context, size_t index, const void *bytes, size_t length)
{
    (void)context, (void)index, (void)bytes, (void)length;
    return nd_fail(ND_BUSY, "no chunk is free");
}

static void a_sinks_failure_is_passed_up(void **state)
{
    (void)state;
    assert_ok(read_fields("'>f4'", "(3,)"));
    const nd_decoder_options options = {
        .format = ND_FORMAT_NPY,
        .length = body.length,
        .limits = ND_DEFAULT_WIRE_LIMITS,
        .sink = {NULL, accept_tensors, refuse_bytes},
    };
    nd_decoder *decoder;
    assert_ok(nd_decoder_open(&options, &decoder));
    assert_fails(nd_decoder_feed(decoder, body.data, body.length), ND_BUSY, "no chunk is free");
    nd_decoder_close(decoder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_version_and_spelling_is_read),
        cmocka_unit_test(big_endian_elements_are_swapped_across_pieces),
        cmocka_unit_test(unsigned_elements_are_widened_across_pieces),
        cmocka_unit_test(unsupported_dtypes_get_a_remedy),
        cmocka_unit_test(malformed_headers_are_refused),
        cmocka_unit_test(a_wrong_length_is_refused_before_anything_is_declared),
        cmocka_unit_test(a_sinks_failure_is_passed_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
