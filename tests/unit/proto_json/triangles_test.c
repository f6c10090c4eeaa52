/* Packing and unpacking in random ranges, against a loop over the elements. */
#include "tests/support/random.h"
#include "tests/unit/proto_json/fixtures.h"

static test_random generator = {17};

typedef struct {
    nd_spec spec;
    nd_matrix_packing packing;
    nd_text whole, packed, zeroed; /* zeroed is whole without its other triangle */
} sample;

static size_t below(size_t bound)
{
    return random_below(&generator, bound);
}

static sample random_sample(void)
{
    const int64_t n = (int64_t)below(below(4) ? 12 : 300), batch = (int64_t)below(n < 12 ? 90 : 3);
    sample made = {{(nd_dtype)below(ND_DTYPE_COUNT), {3, {batch, n, n}}},
                   (nd_matrix_packing)(ND_PACKED_LOWER + below(3))};
    const size_t size = nd_dtype_size(made.spec.dtype);
    for (int64_t i = 0; i < batch * n * n; i++) {
        const int64_t row = i / n % n, column = i % n;
        const bool travels = made.packing == ND_PACKED_UPPER ? column >= row : column <= row;
        const uint64_t bits = random_bits(&generator), kept = travels ? bits : 0;
        nd_text_append(&made.whole, &bits, size);
        nd_text_append(&made.zeroed, &kept, size);
        if (travels) nd_text_append(&made.packed, &bits, size);
    }
    return made;
}

static void sample_free(sample *made)
{
    nd_text_free(&made->whole);
    nd_text_free(&made->packed);
    nd_text_free(&made->zeroed);
}

static size_t random_length(size_t most)
{
    const size_t length = 1 + below((size_t)1 << below(18));
    return ND_MIN(length, most);
}

static nd_status append(void *text, const void *bytes, size_t length)
{
    nd_text_append(text, bytes, length);
    return nd_text_status(text);
}

static void any_ranges_pack_and_unpack(void **state)
{
    (void)state;
    for (int i = 0; i < 300; i++) {
        sample made = random_sample();
        const nd_triangles triangles = nd_triangles_of(&made.spec, made.packing);
        const nd_encoder_tensor tensor = {"a", made.spec, made.whole.data, made.packing};
        assert_int_equal(triangles.bytes, made.packed.length);

        nd_encoder *encoder = open_encoder();
        nd_text unpacked = {0};
        for (size_t at = 0, length; at < triangles.bytes; at += length) {
            assert_non_null(made.packed.data);
            length = random_length(triangles.bytes - at);
            nd_encoder_add_range(encoder, &tensor, at, length);
            assert_int_equal(nd_unpacked_offset(&triangles, at), unpacked.length);
            assert_ok(nd_unpack(&triangles, at, made.packed.data + at, length, append, &unpacked));
        }
        nd_text packed = drain(encoder, random_length(SIZE_MAX));
        assert_bytes(&packed, made.packed.data, made.packed.length);
        assert_bytes(&unpacked, made.zeroed.data, made.zeroed.length);
        nd_text_free(&packed);
        nd_text_free(&unpacked);
        sample_free(&made);
    }
}

static void a_body_may_hold_triangles_and_a_file_may_not(void **state)
{
    (void)state;
    received got = {0};
    for (int i = 0; i < 100; i++) {
        sample made = random_sample();
        const nd_encoder_tensor tensor = {"a", made.spec, made.whole.data, made.packing};
        nd_text body = encode(ND_FORMAT_SAFETENSORS, &tensor, random_length(SIZE_MAX));
        nd_decoder_options options = {ND_FORMAT_SAFETENSORS, .length = body.length,
                                      .limits = ND_DEFAULT_WIRE_LIMITS};
        if (made.packed.length < made.whole.length)
            assert_fails(decode_with(options, &body, 4096, &got), ND_BAD_REQUEST, "data_offsets");
        options.limits.allows_packing = true;
        assert_ok(decode_with(options, &body, random_length(SIZE_MAX), &got));
        assert_int_equal(got.tensors[0].packing, made.packing);
        assert_bytes(&got.data, made.zeroed.data, made.zeroed.length);
        nd_text_free(&body);
        sample_free(&made);
    }
    received_free(&got);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_ranges_pack_and_unpack),
        cmocka_unit_test(a_body_may_hold_triangles_and_a_file_may_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
