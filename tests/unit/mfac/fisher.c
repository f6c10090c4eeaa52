/* Products with the inverse Fisher matrix against the reference, at damp 1e-6. */
#include "tests/unit/mfac/reference.h"

/* The first vector is a row of the window, for which the subtraction cancels most. */
static array draw_vectors(const group *g, int64_t vectors)
{
    array x = array_or_none(ND_F32, vectors * g->count, false);
    double *rows = rows_in_full(g);
    for (int64_t i = 0; i < x.count; i++)
        set(&x, i, i < g->count && g->steps ? rows[i] : random_normal(&rig_random));
    free(rows);
    return x;
}

static void compare_vector(const array *y, const double *wanted, int64_t first, int64_t count)
{
    double error = 0, size = 0;
    for (int64_t i = first; i < first + count; i++) {
        error += pow(get(y, i) - wanted[i], 2);
        size += pow(wanted[i], 2);
    }
    /* Off the span of the window, nothing cancels and only f32's rounding is left. */
    assert_at_most(sqrt(error), (first ? 2e-7 : 2e-5) * sqrt(size));
}

static void check(settings how, int64_t count, int64_t live, int64_t vectors, kind gradients)
{
    group g = group_of(how, count);
    skip_steps(&g, live, gradients);
    array x = draw_vectors(&g, vectors), y = array_or_none(ND_F32, x.count, false);
    double *wanted = zeroed(x.count, sizeof *wanted);
    for (int64_t i = 0; i < x.count; i++)
        wanted[i] = get(&x, i);
    apply_inverse_fisher(&g, vectors, wanted);

    assert_int_equal(solve_fisher(&g, vectors, &x, &y), 0);
    for (int64_t i = 0; i < vectors; i++)
        compare_vector(&y, wanted, i * count, count);
    free(wanted);
    array_close(&x);
    array_close(&y);
    group_close(&g);
}

static void check_both_forms(int64_t m, int64_t count, int64_t live, int64_t vectors,
                             kind gradients)
{
    check((settings){m}, count, live, vectors, gradients);
    check((settings){m, 50, 0.2, vectors % 2}, count, live, vectors, gradients);
}

static void full_and_partial_windows_match(void **state)
{
    (void)state;
    for (kind gradients = INDEPENDENT; gradients < KINDS; gradients++) {
        check_both_forms(1, 77, 1, 1, gradients);
        check_both_forms(7, 333, 4, 2, gradients);
        check_both_forms(41, 130, 41, 11, gradients);
    }
}

static void long_rows_match(void **state)
{
    (void)state;
    check((settings){10}, 12301, 10, 3, INDEPENDENT);
    check((settings){3, 65536, 0.01}, 66000, 3, 2, INDEPENDENT);
}

static void empty_windows_and_vectors_are_fine(void **state)
{
    (void)state;
    check_both_forms(5, 60, 0, 2, INDEPENDENT);
    check_both_forms(5, 60, 5, 0, INDEPENDENT);
    check_both_forms(5, 0, 5, 2, INDEPENDENT);
}

static void rows_and_vectors_may_need_several_batches(void **state)
{
    (void)state;
    if (test_small()) skip();
    check_both_forms(3, 5, 3, 4100, INDEPENDENT);
    check((settings){2100}, 3, 2100, 2, INDEPENDENT);
    check((settings){2100, 2, 0.5}, 3, 2100, 2, INDEPENDENT);
}

static void a_row_that_is_not_finite_is_named(void **state)
{
    (void)state;
    for (int block = 0; block <= 10; block += 10) {
        group g = group_of((settings){6, block, 0.5}, 40);
        skip_steps(&g, 6, INDEPENDENT);
        set(&g.values, 3 * g.entries + 1, NAN);
        array x = draw_vectors(&g, 1), y = array_or_none(ND_F32, x.count, false);
        assert_int_equal(solve_fisher(&g, 1, &x, &y), 4);
        array_close(&x);
        array_close(&y);
        group_close(&g);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(full_and_partial_windows_match),
        cmocka_unit_test(long_rows_match),
        cmocka_unit_test(empty_windows_and_vectors_are_fine),
        cmocka_unit_test(rows_and_vectors_may_need_several_batches),
        cmocka_unit_test(a_row_that_is_not_finite_is_named),
    };
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
