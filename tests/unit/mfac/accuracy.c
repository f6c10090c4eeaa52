/* Steps against the reference, at damp 1e-6. */
#include "tests/unit/mfac/reference.h"

static const settings forms[] = {{0}, {0, 100, 0.1}, {0, 64, 0.3, true}};

/* Skips to shortly before the window is full, and steps until it has wrapped. */
static void check_wrapping(settings how, int64_t count, kind gradients)
{
    group g = group_of(how, count);
    skip_steps(&g, how.m > 8 ? how.m - 1 : 0, gradients);
    while (g.steps <= how.m) {
        draw_gradients(&g, gradients);
        step_and_compare(&g, 1, (nd_grad_factors){1, 1});
    }
    group_close(&g);
}

static void check_every_form(int64_t m, int64_t count, kind gradients)
{
    for (size_t i = 0; i < ND_COUNT(forms); i++) {
        settings how = forms[i];
        how.m = m;
        check_wrapping(how, count, gradients);
    }
}

static void windows_of_any_height_match_however_alike_their_rows(void **state)
{
    (void)state;
    static const int64_t heights[] = {1, 7, 96}, counts[] = {1, 5, 333};
    for (size_t i = 0; i < ND_COUNT(heights); i++)
        for (size_t j = 0; j < ND_COUNT(counts); j++)
            for (kind gradients = INDEPENDENT; gradients < KINDS; gradients++)
                check_every_form(heights[i], counts[j], gradients);
}

static void a_window_much_taller_than_wide_matches(void **state)
{
    (void)state;
    const int64_t m = test_small() ? 200 : 1500;
    check_wrapping((settings){m}, 21, INDEPENDENT);
    check_wrapping((settings){m}, 21, NEARLY_DEPENDENT);
    check_wrapping((settings){m, 8, 0.4}, 21, REPEATED);
}

/* The Gram matrix is then the kernels' own throughout, and A's condition number is about 1e10. */
static void a_run_of_long_repeated_gradients_matches(void **state)
{
    (void)state;
    group g = group_of((settings){test_small() ? 9 : 24}, 30011);
    while (g.steps < g.settings.m + 2) {
        draw_gradients(&g, REPEATED);
        assert_int_equal(take_step(&g, 1, (nd_grad_factors){1, 1}).minor, 0);
    }
    draw_gradients(&g, REPEATED);
    step_and_compare(&g, 1, (nd_grad_factors){1, 1});
    group_close(&g);
}

static void long_dense_rows_match_at_every_alignment(void **state)
{
    (void)state;
    check_wrapping((settings){19}, 12287, INDEPENDENT);
    check_wrapping((settings){3}, 12288, INDEPENDENT);
    check_wrapping((settings){9}, 73730, NEARLY_DEPENDENT);
}

static void blocks_of_any_length_and_density_match(void **state)
{
    (void)state;
    static const struct {
        settings how;
        int64_t count;
    } cases[] = {
        {{2, 1, 0.01}, 12290},           {{3, 7, 0.3, true}, 25001},    {{18, 25344, 0.01}, 51000},
        {{2, 25344, 0.01}, 25344},       {{3, 25344, 0.01, true}, 900}, {{2, 58112, 0.001}, 58113},
        {{3, 65536, 0.02, true}, 70001}, {{2, 65536, 1}, 65539},
    };
    for (size_t i = 0; i < ND_COUNT(cases); i++)
        check_wrapping(cases[i].how, cases[i].count, i % 2 ? INDEPENDENT : TIED);
}

static const layout mixed[] = {
    {0, ND_F32, ND_F32},         {301, ND_BF16, ND_F32}, {1, ND_F16, ND_F64},
    {0, ND_F16, ND_F16, true},   {0, ND_F32, ND_BF16},   {8500, ND_F16, ND_BF16, true},
    {77, ND_BF16, ND_F16, true}, {130, ND_F32, ND_F64},  {0, ND_F32, ND_F32},
};

/* Factors that are not powers of two round, which shows a multiplication fused with the error. */
static void groups_of_mixed_and_empty_tensors_step_together(void **state)
{
    (void)state;
    group groups[] = {
        group_open((settings){2}, mixed, ND_COUNT(mixed)),
        group_open((settings){3}, mixed, 1),
        group_open((settings){5, 1000, 0.05}, mixed, ND_COUNT(mixed)),
        group_open((settings){2, 16, 0.5}, mixed + 3, 2),
        group_open((settings){3, 50, 0.1, true}, mixed, ND_COUNT(mixed)),
    };
    groups[2].damp = 0.3;
    skip_steps(&groups[2], 2, INDEPENDENT);
    for (int step = 0; step < 4; step++) {
        for (size_t i = 0; i < ND_COUNT(groups); i++)
            draw_gradients(&groups[i], INDEPENDENT);
        step_and_compare(groups, ND_COUNT(groups), (nd_grad_factors){1 / 3.0f, 0.7f});
    }
    for (size_t i = 0; i < ND_COUNT(groups); i++)
        group_close(&groups[i]);
}

static void a_group_may_have_very_many_tensors(void **state)
{
    (void)state;
    layout layouts[1100];
    for (size_t i = 0; i < ND_COUNT(layouts); i++)
        layouts[i] = (layout){(int64_t)random_below(&rig_random, 9), ND_F32, ND_BF16};
    group g = group_open((settings){4}, layouts, ND_COUNT(layouts));
    skip_steps(&g, 6, INDEPENDENT);
    draw_gradients(&g, INDEPENDENT);
    step_and_compare(&g, 1, (nd_grad_factors){1, 1});
    group_close(&g);
}

static uint64_t digest_of_a_run(settings how)
{
    rig_random = (test_random){1};
    group g = group_of(how, test_small() ? 13000 : 300000);
    while (g.steps <= how.m) {
        draw_gradients(&g, NEARLY_DEPENDENT);
        assert_int_equal(take_step(&g, 1, (nd_grad_factors){1, 1}).minor, 0);
    }
    const uint64_t digest = group_digest(&g);
    group_close(&g);
    return digest;
}

static void the_same_run_gives_the_same_bits(void **state)
{
    (void)state;
    assert_int_equal(digest_of_a_run((settings){4}), digest_of_a_run((settings){4}));
    assert_int_equal(digest_of_a_run((settings){4, 500, 0.2}),
                     digest_of_a_run((settings){4, 500, 0.2}));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(windows_of_any_height_match_however_alike_their_rows),
        cmocka_unit_test(a_window_much_taller_than_wide_matches),
        cmocka_unit_test(a_run_of_long_repeated_gradients_matches),
        cmocka_unit_test(long_dense_rows_match_at_every_alignment),
        cmocka_unit_test(blocks_of_any_length_and_density_match),
        cmocka_unit_test(groups_of_mixed_and_empty_tensors_step_together),
        cmocka_unit_test(a_group_may_have_very_many_tensors),
        cmocka_unit_test(the_same_run_gives_the_same_bits),
    };
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
