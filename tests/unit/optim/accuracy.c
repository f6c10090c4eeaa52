/* Steps against the float64 reference. */
#include <stdio.h>

#include "tests/unit/optim/reference.h"

enum {
    DECAY = 1 << 0,
    MAXIMIZE = 1 << 1,
    SKIP_ZEROS = 1 << 2,
    MAX_UNORM = 1 << 3,
    PERCENTILE = 1 << 4,
    GRAD_SCALE = 1 << 5,
    CLIP_NORM = 1 << 6,
    UNCHECKED = 1 << 7,
    EVERY_OPTION = (1 << 8) - 1,
};

static nd_first_order_hyper with_options(nd_first_order_hyper hyper, unsigned options)
{
    if (options & DECAY) hyper.weight_decay = 0.3;
    if (options & MAX_UNORM) hyper.max_unorm = 0.25;
    if (options & PERCENTILE) hyper.percentile_clipping = 5;
    hyper.maximize = options & MAXIMIZE;
    hyper.skip_zeros = options & SKIP_ZEROS;
    return hyper;
}

static model open_with_options(const variant *v, unsigned options)
{
    model m = model_open(v->algorithm);
    m.random.state += options;
    if (options & GRAD_SCALE) m.task.grad_scale = 3;
    if (options & CLIP_NORM) m.task.clip_norm = 10;
    m.task.check = !(options & UNCHECKED);
    return m;
}

/* The gradients' size varies, so that some steps are clipped and some are not. Ends the model. */
static void run(model *m, const char *name, int steps)
{
    static const double sizes[] = {1, 2, 0.1, 1.5};
    for (int i = 0; i < (test_small() ? 2 : steps); i++) {
        model_draw_gradients(m, sizes[i % ND_COUNT(sizes)]);
        step_and_compare(m, name);
    }
    model_close(m);
}

static void run_options(const variant *v, unsigned options)
{
    char name[64];
    snprintf(name, sizeof name, "%s with options %#x", v->name, options);
    model m = open_with_options(v, options);
    model_add_every_layout(&m, with_options(v->hyper, options), 300, false);
    run(&m, name, 4);
}

static void every_algorithm_layout_and_option(void **state)
{
    (void)state;
    for (size_t i = 0; i < variant_count; i += test_small() ? 5 : 1) {
        run_options(&variants[i], EVERY_OPTION & ~UNCHECKED);
        if (test_small()) continue;
        run_options(&variants[i], EVERY_OPTION);
        for (unsigned option = 1; option < EVERY_OPTION; option *= 2)
            run_options(&variants[i], option);
    }
}

/* Those of vectors, of blocks, of a thread block's stride, and of both back ends' chunks. */
static void sizes_around_every_edge(void **state)
{
    (void)state;
    static const int64_t edges[] = {1, 4, 8, 16, 32, 128, 256, 2048, 8192, 16384, 65536};
    const variant *v = variant_named("adam amsgrad");
    const nd_first_order_hyper hyper = with_options(v->hyper, MAX_UNORM);
    for (size_t i = 0; i < ND_COUNT(edges); i++) {
        if (test_small() && edges[i] != 1 && edges[i] != 2048) continue;
        model m = open_with_options(v, 0);
        for (int64_t count = edges[i] - 1; count <= edges[i] + 1; count++)
            for (nd_state_kind kind = ND_STATE_FP32; kind <= ND_STATE_STATIC8; kind++) {
                model_add(&m, hyper, (layout){count, ND_F32, ND_F32, kind});
                model_add(&m, hyper, (layout){count, ND_BF16, ND_F16, kind, .master = true});
            }
        run(&m, "edges", 2);
    }
}

/* More tensors than a thread block has threads, or than go to the card in one batch. */
static void many_tensors_each_with_its_own_settings(void **state)
{
    (void)state;
    const variant *v = variant_named("adamw");
    model m = open_with_options(v, GRAD_SCALE | CLIP_NORM);
    while (m.task.count < (test_small() ? 30 : 600)) {
        nd_first_order_hyper hyper = with_options(v->hyper, random_bits(&m.random) & ~PERCENTILE);
        hyper.lr = random_uniform(&m.random);
        hyper.amsgrad = random_below(&m.random, 2);
        model_add_every_layout(&m, hyper, random_below(&m.random, 3) * 127, false);
        m.tensors[m.task.count - 1].steps = (int64_t)random_below(&m.random, 50);
    }
    run(&m, "many tensors", 2);
}

/* More chunks than a thread block has threads, and enough work for the CPU's whole team. */
static void a_long_tensor(void **state)
{
    (void)state;
    if (test_small()) skip();
    const variant *v = variant_named("lars");
    model m = open_with_options(v, CLIP_NORM);
    model_add(&m, v->hyper, (layout){4200001, ND_F32, ND_F32, ND_STATE_STATIC8});
    run(&m, "a long tensor", 1);
}

static void only_empty_tensors(void **state)
{
    (void)state;
    const variant *v = variant_named("lamb");
    model m = open_with_options(v, CLIP_NORM);
    model_add(&m, with_options(v->hyper, EVERY_OPTION),
              (layout){0, ND_F32, ND_F32, ND_STATE_STATIC8});
    run(&m, "empty", 2);
}

static void history_wraps_around(void **state)
{
    (void)state;
    if (test_small()) skip();
    static const int percentiles[] = {0, 1, 50, 98, 99};
    nd_first_order_hyper hyper = variant_named("sgd")->hyper;
    model m = model_open(ND_SGD);
    for (size_t i = 0; i < ND_COUNT(percentiles); i++) {
        hyper.percentile_clipping = percentiles[i];
        model_add(&m, hyper, (layout){20, ND_F32, ND_F32});
    }
    run(&m, "history", 2 * ND_HISTORY_LENGTH + 5);
}

/* Only they are dithered, and their blocks are wide as soon as the squares span three decades. */
static void later_steps_of_8_bit_state(void **state)
{
    (void)state;
    for (size_t i = 0; i < variant_count; i += test_small() ? 5 : 1) {
        model m = model_open(variants[i].algorithm);
        for (nd_state_kind kind = ND_STATE_BLOCKWISE8; kind <= ND_STATE_STATIC8; kind++)
            model_add(&m, variants[i].hyper, (layout){600, ND_F32, ND_F32, kind});
        for (int step = 0; step < (test_small() ? 12 : 40); step++) {
            model_draw_gradients(&m, 1);
            for (int k = 0; k < ND_STATE_BLOCK; k++)
                set(&m.tensors[0], GRAD, k, random_normal(&m.random));
            if (step == 20) set(&m.tensors[1], GRAD, 9, 1e15);
            step_and_compare(&m, variants[i].name);
        }
        model_close(&m);
    }
}

/* The first norms are 0, and later so are more than the percentile's share of them. */
static void gradients_of_zeros_set_no_limit(void **state)
{
    (void)state;
    nd_first_order_hyper hyper = {.lr = 1, .percentile_clipping = 5};
    model m = model_open(ND_SGD);
    tensor *t = model_add(&m, hyper, (layout){1, ND_F32, ND_F32});
    for (int step = 1; step <= (test_small() ? 12 : 120); step++) {
        const double grad = step <= 3 || step % 2 ? 0 : step % 50 ? 2 : 9;
        set(t, PARAM, 0, 0);
        set(t, GRAD, 0, grad);
        step_and_compare(&m, "zeros");
        assert_near(get(t, PARAM, 0), -fmin(grad, 2), 1e-6);
    }
    model_close(&m);
}

static void a_written_weight_replaces_its_master(void **state)
{
    (void)state;
    const variant *v = variant_named("adamw");
    model m = model_open(v->algorithm);
    model_add_every_layout(&m, with_options(v->hyper, SKIP_ZEROS | MAX_UNORM), 300, false);
    for (size_t i = 0; i < m.task.count; i++)
        for (int64_t k = 0; k < m.tensors[i].layout.count; k += 3)
            set(&m.tensors[i], PARAM, k, 7);
    run(&m, "written weights", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_algorithm_layout_and_option),
        cmocka_unit_test(sizes_around_every_edge),
        cmocka_unit_test(many_tensors_each_with_its_own_settings),
        cmocka_unit_test(a_long_tensor),
        cmocka_unit_test(only_empty_tensors),
        cmocka_unit_test(history_wraps_around),
        cmocka_unit_test(later_steps_of_8_bit_state),
        cmocka_unit_test(gradients_of_zeros_set_no_limit),
        cmocka_unit_test(a_written_weight_replaces_its_master),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
