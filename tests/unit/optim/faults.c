/* Gradients that are not finite, or nearly not. */
#include <float.h>

#include "tests/unit/optim/reference.h"

/* With everything that writes before the last pass: a history and static scales. */
static model seasoned_model(void)
{
    nd_first_order_hyper hyper = variant_named("lamb")->hyper;
    hyper.percentile_clipping = 5;
    model m = model_open(ND_LAMB);
    model_add_every_layout(&m, hyper, 300, false);
    model_add(&m, hyper, (layout){test_small() ? 9000 : 70000, ND_F32, ND_F64, ND_STATE_STATIC8});
    model_draw_gradients(&m, 1);
    step_and_compare(&m, "before the fault");
    return m;
}

static void expect_refusal(model *m, size_t culprit, double value)
{
    tensor *t = &m->tensors[culprit];
    const uint64_t before = model_digest(m);
    set(t, GRAD, t->layout.count - 1, value);
    assert_int_equal(model_step(m).non_finite, culprit);
    assert_int_equal(model_digest(m), before);
}

static void a_refused_step_names_the_first_culprit_and_writes_nothing(void **state)
{
    (void)state;
    static const double faults[] = {NAN, INFINITY, -INFINITY};
    model m = seasoned_model();
    for (int i = (int)m.task.count - 1; i >= 0; i -= test_small() ? 7 : 1)
        expect_refusal(&m, i, faults[i % ND_COUNT(faults)]);
    model_draw_gradients(&m, 1);
    step_and_compare(&m, "after the faults");
    model_close(&m);
}

static void overflow_in_conversion_or_scaling_is_refused(void **state)
{
    (void)state;
    model m = seasoned_model();
    expect_refusal(&m, m.task.count - 1, 1e39);
    m.task.grad_scale = 0.125;
    expect_refusal(&m, m.task.count - 1, 1e38);
    model_close(&m);
}

static void norms_neither_overflow_nor_vanish(void **state)
{
    (void)state;
    static const double sizes[] = {FLT_MAX, 1e25, 1e-25};
    nd_first_order_hyper hyper = variant_named("sgd")->hyper;
    hyper.max_unorm = 0.01;
    for (size_t i = 0; i < ND_COUNT(sizes); i++) {
        model m = model_open(ND_SGD);
        m.task.clip_norm = 1e20;
        model_add(&m, hyper, (layout){1000, ND_F32, ND_F32});
        model_draw_gradients(&m, sizes[i]);
        step_and_compare(&m, "extreme norms");
        model_close(&m);
    }
}

/* With f32 state it spreads as the formulas say; with 8-bit state the element stands still. */
static void an_unchecked_fault_stays_in_its_element(void **state)
{
    (void)state;
    for (size_t i = 0; i < variant_count; i += test_small() ? 5 : 1) {
        nd_first_order_hyper hyper = variants[i].hyper;
        hyper.max_unorm = 0;
        model m = model_open(variants[i].algorithm);
        m.task.check = false;
        model_add_every_layout(&m, hyper, 300, false);
        model_draw_gradients(&m, 1);
        step_and_compare(&m, variants[i].name);
        for (size_t k = 0; k < m.task.count; k++) {
            set(&m.tensors[k], GRAD, 7, NAN);
            set(&m.tensors[k], GRAD, 299, -INFINITY);
        }
        step_and_compare(&m, variants[i].name);
        model_close(&m);
    }
}

static void a_square_that_overflows_leaves_its_block_finite(void **state)
{
    (void)state;
    for (nd_state_kind kind = ND_STATE_BLOCKWISE8; kind <= ND_STATE_STATIC8; kind++) {
        model m = model_open(ND_ADAM);
        tensor *t =
            model_add(&m, variant_named("adam")->hyper, (layout){256, ND_F32, ND_F32, kind});
        for (int step = 0; step < 3; step++) {
            model_draw_gradients(&m, 1);
            if (step == 0) set(t, GRAD, 0, 1e30);
            assert_true(model_step(&m).non_finite == -1);
        }
        for (int i = 1; i < 256; i++)
            assert_true(isfinite(get(t, PARAM, i)));
        model_close(&m);
    }
}

static void measuring_gives_the_verdict_of_a_step_and_writes_nothing(void **state)
{
    (void)state;
    model m = model_open(ND_ADAM);
    m.task.grad_scale = 3;
    m.task.clip_norm = 0.5;
    model_add_every_layout(&m, variant_named("adam")->hyper, 5000, false);
    model_draw_gradients(&m, 1);
    const uint64_t before = model_digest(&m);
    const nd_step_verdict measured = model_measure(&m);
    assert_int_equal(model_digest(&m), before);
    assert_int_equal(measured.non_finite, -1);
    assert_true(measured.grad_norm > 0 && measured.grad_norm == model_step(&m).grad_norm);

    set(&m.tensors[2], GRAD, 7, INFINITY);
    assert_int_equal(model_measure(&m).non_finite, 2);
    model_close(&m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refused_step_names_the_first_culprit_and_writes_nothing),
        cmocka_unit_test(overflow_in_conversion_or_scaling_is_refused),
        cmocka_unit_test(norms_neither_overflow_nor_vanish),
        cmocka_unit_test(an_unchecked_fault_stays_in_its_element),
        cmocka_unit_test(a_square_that_overflows_leaves_its_block_finite),
        cmocka_unit_test(measuring_gives_the_verdict_of_a_step_and_writes_nothing),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
