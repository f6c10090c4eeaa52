/* Steps that must be refused whole, and state that must not lead the kernels astray. */
#include "tests/unit/mfac/reference.h"

enum { GROUPS = 3 };
static const nd_grad_factors plain = {1, 1};

/* With full windows, so that a step has something to overwrite. */
static int open_groups(void **state)
{
    static const layout layouts[] = {{150, ND_BF16, ND_F32, true}, {61, ND_F32, ND_F64}};
    static const settings all[GROUPS] = {{3}, {3, 32, 0.1}, {3, 100, 0.02, true}};
    group *groups = *state = zeroed(GROUPS, sizeof *groups);
    for (int i = 0; i < GROUPS; i++) {
        groups[i] = group_open(all[i], layouts, ND_COUNT(layouts));
        skip_steps(&groups[i], 4, INDEPENDENT);
    }
    return 0;
}

static int close_groups(void **state)
{
    group *groups = *state;
    for (int i = 0; i < GROUPS; i++)
        group_close(&groups[i]);
    free(groups);
    return 0;
}

static void draw_all(group *groups)
{
    for (int i = 0; i < GROUPS; i++)
        draw_gradients(&groups[i], INDEPENDENT);
}

static void expect_refusal(group *groups, size_t culprit, int minor)
{
    uint64_t before[GROUPS];
    for (int i = 0; i < GROUPS; i++)
        before[i] = group_digest(&groups[i]);
    const nd_step_verdict verdict = take_step(groups, GROUPS, plain);
    assert_int_equal(verdict.minor, minor);
    assert_int_equal(verdict.group, culprit);
    for (int i = 0; i < GROUPS; i++)
        assert_int_equal(group_digest(&groups[i]), before[i]);
}

static void a_gradient_that_is_not_finite_changes_nothing(void **state)
{
    static const double faults[] = {NAN, INFINITY, -INFINITY, 1e39};
    group *groups = *state;
    for (size_t i = 0; i < ND_COUNT(faults); i++) {
        draw_all(groups);
        for (int culprit = GROUPS - 1; culprit >= 0; culprit--) {
            set(&groups[culprit].tensors[1].grad, 60, faults[i]);
            expect_refusal(groups, culprit, 2);
        }
    }
    draw_all(groups);
    step_and_compare(groups, GROUPS, plain);
}

static void an_error_that_overflows_changes_nothing(void **state)
{
    group *groups = *state;
    draw_all(groups);
    set(&groups[2].error, 7, 3e38);
    set(&groups[2].tensors[0].grad, 7, 3e38);
    expect_refusal(groups, 2, 2);
}

static void an_indefinite_matrix_changes_nothing(void **state)
{
    group *groups = *state;
    draw_all(groups);
    set(&groups[1].gram, 8, -1);
    expect_refusal(groups, 1, 3);
}

static void gradients_of_any_finite_size_are_taken(void **state)
{
    static const float sizes[] = {0, 1e-30f, 1e30f};
    group *groups = *state;
    for (size_t i = 0; i < ND_COUNT(sizes); i++) {
        draw_all(groups);
        step_and_compare(groups, GROUPS, (nd_grad_factors){sizes[i], 1});
    }
}

static void an_index_outside_its_block_is_passed_over(void **state)
{
    group *groups = *state;
    for (group *g = groups + 1; g < groups + GROUPS; g++) {
        indices_of(g)[0] = (uint16_t)g->settings.block;
        indices_of(g)[g->entries - 1] = (uint16_t)(g->count % g->settings.block);
        indices_of(g)[3 * g->entries - 1] = UINT16_MAX;
        skip_steps(g, 0, INDEPENDENT); /* for the Gram matrix without those entries */
    }
    draw_all(groups);
    step_and_compare(groups, GROUPS, plain);
}

#define WITH_GROUPS(test) cmocka_unit_test_setup_teardown(test, open_groups, close_groups)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_GROUPS(a_gradient_that_is_not_finite_changes_nothing),
        WITH_GROUPS(an_error_that_overflows_changes_nothing),
        WITH_GROUPS(an_indefinite_matrix_changes_nothing),
        WITH_GROUPS(gradients_of_any_finite_size_are_taken),
        WITH_GROUPS(an_index_outside_its_block_is_passed_over),
    };
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
