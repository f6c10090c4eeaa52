/* Random tensors through every format, whole and damaged. The fixtures check on every write that
 * a sink gets no more than was declared. */
#include "common/element.h"
#include "tests/support/random.h"
#include "tests/unit/proto_json/fixtures.h"

static test_random generator = {2024};
static received got;

typedef struct {
    nd_format format;
    nd_spec spec;
    nd_text values, body;
} sample;

static size_t below(size_t bound)
{
    return random_below(&generator, bound);
}

static size_t random_piece(void)
{
    return 1 + below((size_t)1 << below(18));
}

static nd_spec random_spec(int64_t most_elements)
{
    nd_spec spec = {.dtype = (nd_dtype)below(ND_DTYPE_COUNT),
                    .shape.rank = (int)below(ND_MAX_RANK + 1)};
    for (int axis = 0; axis < spec.shape.rank; axis++) {
        const int64_t dim = below(20) ? 1 + (int64_t)below(below(3) ? 3 : most_elements) : 0;
        spec.shape.dims[axis] = ND_MIN(dim, most_elements);
        most_elements /= ND_MAX(spec.shape.dims[axis], 1);
    }
    return spec;
}

/* Any bits that JSON can carry: it has one NaN and one true. */
static nd_text random_values(const nd_spec *spec)
{
    nd_text values = {0};
    for (int64_t i = 0; i < nd_shape_count(&spec->shape); i++) {
        const uint64_t bits = random_bits(&generator);
        nd_text_append(&values, &bits, nd_dtype_size(spec->dtype));
        const double value = nd_load_real(spec->dtype, values.data, i);
        if (isnan(value)) nd_store_real(spec->dtype, values.data, i, NAN);
        if (spec->dtype == ND_BOOL) values.data[i] &= 1;
    }
    return values;
}

static sample random_sample(int64_t most_elements)
{
    sample made = {.format = (nd_format)(ND_FORMAT_JSON + below(4)),
                   .spec = random_spec(most_elements)};
    if (made.format == ND_FORMAT_NPY && made.spec.dtype == ND_BF16) made.spec.dtype = ND_F16;
    made.values = random_values(&made.spec);
    made.body =
        encode(made.format, &(nd_encoder_tensor){"x", made.spec, made.values.data}, random_piece());
    return made;
}

static void sample_free(sample *made)
{
    nd_text_free(&made->values);
    nd_text_free(&made->body);
}

static nd_status read_sample(const sample *made)
{
    if (made->format == ND_FORMAT_JSON)
        return decode_json(made->body.data, made->body.length, &got);
    const nd_decoder_options options = {
        .format = made->format,
        .raw_spec = made->spec,
        .length = below(2) ? made->body.length : ND_UNKNOWN_LENGTH,
        .limits = ND_DEFAULT_WIRE_LIMITS,
    };
    return decode_with(options, &made->body, random_piece(), &got);
}

static void tensors_come_back_bit_for_bit(void **state)
{
    (void)state;
    for (int i = 0; i < 2000; i++) {
        sample made = random_sample(i % 40 ? 100 : 40000);
        assert_ok(read_sample(&made));
        assert_true(got.count == 1 && nd_spec_equal(&got.tensors[0].spec, &made.spec));
        assert_bytes(&got.data, made.values.data, made.values.length);
        if (made.format != ND_FORMAT_RAW)
            assert_int_equal(nd_format_sniff(made.body.data, made.body.length), made.format);
        sample_free(&made);
    }
}

static void any_other_length_is_refused(void **state)
{
    (void)state;
    for (int i = 0; i < 200; i++) {
        sample made = random_sample(20);
        const size_t whole = made.body.length;
        nd_text_append(&made.body, "]]]", 3);
        for (made.body.length = 0; made.body.length <= whole + 3; made.body.length++) {
            const nd_code wanted = made.body.length == whole ? ND_OK : ND_BAD_REQUEST;
            assert_fails(read_sample(&made), wanted, "");
        }
        sample_free(&made);
    }
}

static void mutate(nd_text *body)
{
    static const char telling[] = "[]{}(),:'\"\\-.eE0019 nu>\xff";
    if (!body->length) return;
    char *at = body->data + below(body->length);
    const size_t after = (size_t)(body->data + body->length - at - 1);
    switch (below(4)) {
    case 0: *at = (char)below(256); break;
    case 1: *at = telling[below(sizeof telling)]; break;
    case 2: memmove(at, body->data, below(after + 1)); break;
    default: memmove(at, at + 1, after); body->length--;
    }
}

static void damage_is_refused_or_read_whole(void **state)
{
    (void)state;
    int refused = 0, accepted = 0;
    for (int i = 0; i < 40000; i++) {
        sample made = random_sample(8);
        for (size_t count = 1 + below(3); count; count--)
            mutate(&made.body);
        const nd_code code = read_sample(&made).code;
        assert_true(!code || code == ND_BAD_REQUEST || code == ND_BAD_ARGUMENT ||
                    code == ND_TOO_LARGE);
        refused += code != ND_OK;
        accepted += code == ND_OK;
        sample_free(&made);
    }
    assert_true(refused > 1000 && accepted > 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_come_back_bit_for_bit),
        cmocka_unit_test(any_other_length_is_refused),
        cmocka_unit_test(damage_is_refused_or_read_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
