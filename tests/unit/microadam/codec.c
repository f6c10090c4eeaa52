/* Four-bit codes of plain arrays. */
#include "kernels/optim/microadam/microadam.h"
#include "tests/unit/microadam/reference.h"

static const nd_dtype dtypes[] = {ND_F32, ND_BF16, ND_F16};

typedef struct {
    array x;
    plain_codes plain;
    packed_codes packed;
    nd_minmax4 codes;
} sample;

static sample sample_open(nd_dtype dtype, int64_t count, int64_t block)
{
    sample s = {array_open(dtype, count), plain_codes_open(count, block)};
    s.packed = packed_codes_open(&s.plain);
    s.codes =
        (nd_minmax4){count, block, s.packed.codes.device, s.packed.lo.device, s.packed.hi.device};
    return s;
}

static void sample_close(sample *s)
{
    array_close(&s->x);
    plain_codes_close(&s->plain);
    packed_codes_close(&s->packed);
}

/* Returns the first bad index, or -1. */
static int64_t encode(sample *s)
{
    const nd_microadam_kernels *kernels = nd_microadam_for(rig_device);
    array first_bad = array_open(ND_I64, 1);
    array workspace = array_open(ND_U8, (int64_t)kernels->encode_workspace(rig_device, &s->codes));
    array_clear(&workspace);
    assert_ok(kernels->encode(rig_stream, s->x.dtype, array_send(&s->x), &s->codes,
                              first_bad.device, array_send(&workspace)));
    assert_untouched(&s->x);
    array_fetch(&workspace);
    array_fetch(&first_bad);
    const int64_t found = *(const int64_t *)first_bad.host;
    array_close(&workspace);
    array_close(&first_bad);
    return found;
}

static void decode(const sample *s, float alpha, const void *addend, array *y)
{
    assert_ok(nd_microadam_for(rig_device)
                  ->decode(rig_stream, &s->codes, alpha, y->dtype, addend, y->device));
    array_fetch(y);
}

static void compare_both_ways(sample *s, nd_dtype dtype, test_random *random)
{
    float *x = zeroed(s->x.count, sizeof *x);
    for (int64_t i = 0; i < s->x.count; i++)
        x[i] = get(&s->x, i);
    plain_encode(&s->plain, x);
    assert_int_equal(encode(s), -1);
    assert_codes_equal(&s->packed, &s->plain);

    array y = array_open(dtype, s->x.count);
    decode(s, 1, NULL, &y);
    for (int64_t i = 0; i < y.count; i++)
        assert_same("decoded", i, get(&y, i), plain_decode(&s->plain, i, 1, dtype));
    array_draw(&y, NORMAL, random);
    for (int64_t i = 0; i < y.count; i++)
        x[i] = nd_round_to(dtype, get(&y, i) + plain_decode(&s->plain, i, -0.3f, dtype));
    decode(s, -0.3f, array_send(&y), &y);
    for (int64_t i = 0; i < y.count; i++)
        assert_same("added", i, get(&y, i), x[i]);
    array_close(&y);
    free(x);
}

static void codes_are_exact_for_any_block(void **state)
{
    (void)state;
    static const int64_t cases[][2] = {
        {0, 4},       {1, 1},        {8195, 1},     {1001, 2},          {8207, 3},
        {8200, 7},    {4096, 8},     {8256, 32},    {9001, 33},         {16384, 64},
        {9006, 1001}, {16385, 8192}, {25000, 8193}, {20003, INT64_MAX}, {140001, 135001}};
    test_random random = {1};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        for (filling kind = 0; kind < FILLINGS; kind++) {
            sample s = sample_open(dtypes[(i + kind) % 3], cases[i][0], cases[i][1]);
            array_draw(&s.x, kind, &random);
            compare_both_ways(&s, dtypes[random_below(&random, 3)], &random);
            sample_close(&s);
        }
    }
}

static void codes_are_exact_for_constant_and_subnormal_blocks(void **state)
{
    (void)state;
    test_random random = {2};
    for (int i = 0; i < 4; i++) {
        sample s = sample_open(dtypes[i % 2], 999, 10);
        for (int64_t k = 0; k < s.x.count; k++)
            set(&s.x, k, i < 2 ? (double)(k - k % 10 - 500) : 0x1p-133 * random_normal(&random));
        compare_both_ways(&s, ND_F32, &random);
        sample_close(&s);
    }
}

/* Here a quotient that is off in its last place gives another code. */
static void codes_are_exact_on_and_beside_their_borders(void **state)
{
    (void)state;
    enum { BORDERS = 15, AROUND = 5, BLOCK = 2 + BORDERS * AROUND, BLOCKS = 2400 };
    test_random random = {3};
    sample s = sample_open(ND_F32, (int64_t)BLOCKS * BLOCK, BLOCK);
    for (int64_t block = 0, k = 0; block < BLOCKS; block++) {
        const double size = ldexp(1, (int)(block % 240) - 125);
        const float lo = nd_round_to(ND_BF16, (float)(-size * fabs(random_normal(&random))));
        const float hi = nd_round_to(ND_BF16, (float)(size * fabs(random_normal(&random))));
        set(&s.x, k++, lo);
        set(&s.x, k++, hi);
        for (int i = 0; i < BORDERS * AROUND; i++) {
            const int border = i / AROUND, aside = i % AROUND - AROUND / 2;
            const double offset = (border + 0.5) * ((hi - lo) / BORDERS);
            set(&s.x, k++, lo + offset * (1 + aside * 0x1p-24));
        }
    }
    compare_both_ways(&s, ND_F32, &random);
    sample_close(&s);
}

static void a_range_may_be_wider_than_f32_holds(void **state)
{
    (void)state;
    const double most = nd_bf16_to_f32(0x7f7f);
    sample s = sample_open(ND_F32, 101, 101);
    for (int i = 0; i <= 100; i++)
        set(&s.x, i, most * (i - 50) / 50);
    assert_int_equal(encode(&s), -1);
    array y = array_open(ND_F32, s.x.count);
    decode(&s, 1, NULL, &y);
    for (int i = 0; i <= 100; i++)
        assert_near(get(&y, i), get(&s.x, i), 1.0001 * most / 15);
    array_close(&y);
    sample_close(&s);
}

static void names_the_first_value_that_bf16_cannot_bound(void **state)
{
    (void)state;
    static const struct {
        int at;
        float value;
    } faults[] = {{20002, NAN}, {9000, -INFINITY}, {8999, 0x1.fe0002p127f}, {0, NAN}};
    sample s = sample_open(ND_F32, 20003, 64);
    array_clear(&s.x);
    for (size_t i = 0; i < ND_COUNT(faults); i++) {
        set(&s.x, faults[i].at, faults[i].value);
        assert_int_equal(encode(&s), faults[i].at);
    }
    sample_close(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_are_exact_for_any_block),
        cmocka_unit_test(codes_are_exact_for_constant_and_subnormal_blocks),
        cmocka_unit_test(codes_are_exact_on_and_beside_their_borders),
        cmocka_unit_test(a_range_may_be_wider_than_f32_holds),
        cmocka_unit_test(names_the_first_value_that_bf16_cannot_bound),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
