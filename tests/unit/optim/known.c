/* Steps whose results can be worked out by hand. */
#include "common/element.h"
#include "tests/unit/optim/rig.h"

#define PLAIN .percentile_clipping = 100
#define ADAM PLAIN, .betas = {0.9, 0.999}, .eps = 1e-8

typedef struct {
    nd_algorithm algorithm;
    nd_first_order_hyper hyper;
    double weights[2], grads[2], wanted[2];
} example;

static void first_steps(void **state)
{
    (void)state;
    static const example examples[] = {
        {ND_ADAMW,
         {ADAM, .lr = 0.1, .weight_decay = 0.5, .decoupled_weight_decay = true},
         {1, 1},
         {1, 0},
         {0.85, 0.95}},
        {ND_LION,
         {PLAIN, .lr = 0.1, .betas = {0.9, 0.99}, .weight_decay = 0.5},
         {1, 1},
         {-0.01, 0},
         {1.05, 0.95}},
        {ND_LAMB, {ADAM, .lr = 0.1, .max_unorm = 0.1}, {3, 4}, {1, 1}, {2.964645, 3.964645}},
        /* The cap does not hold a fresh bias at zero. */
        {ND_LAMB, {ADAM, .lr = 0.1, .max_unorm = 0.1}, {0, 0}, {1, -1}, {-0.1, 0.1}},
    };
    for (const example *e = examples; e < examples + ND_COUNT(examples); e++) {
        model m = model_open(e->algorithm);
        tensor *t = model_add(&m, e->hyper, (layout){2, ND_F32, ND_F32});
        for (int i = 0; i < 2; i++) {
            set(t, PARAM, i, e->weights[i]);
            set(t, GRAD, i, e->grads[i]);
        }
        model_step(&m);
        for (int i = 0; i < 2; i++)
            assert_near(get(t, PARAM, i), e->wanted[i], 1e-6);
        model_close(&m);
    }
}

static void a_master_keeps_updates_that_bf16_would_lose(void **state)
{
    (void)state;
    if (test_small()) skip();
    for (int master = 0; master < 2; master++) {
        model m = model_open(ND_SGD);
        tensor *t = model_add(&m, (nd_first_order_hyper){PLAIN, .lr = 1e-3},
                              (layout){1, ND_BF16, ND_BF16, .master = master});
        set(t, PARAM, 0, 1);
        set(t, GRAD, 0, 1);
        for (int step = 0; step < 100; step++)
            model_step(&m);
        assert_near(get(t, PARAM, 0), master ? 0.9 : 1, 0x1p-9);
        model_close(&m);
    }
}

/* Were its mean kept beside a square of 0, the second element would move by m / eps, to about
 * -4205. */
static void a_tiny_square_causes_no_jump(void **state)
{
    (void)state;
    for (nd_state_kind kind = ND_STATE_FP32; kind <= ND_STATE_STATIC8; kind++) {
        model m = model_open(ND_ADAM);
        tensor *t = model_add(&m, (nd_first_order_hyper){ADAM, .lr = 1},
                              (layout){256, ND_F32, ND_F32, kind});
        set(t, PARAM, 1, 0);
        for (int first = 1; first >= 0; first--) {
            set(t, GRAD, 0, first);
            set(t, GRAD, 1, first * 1e-4);
            model_step(&m);
        }
        assert_near(get(t, PARAM, 1), -1.67, kind == ND_STATE_FP32 ? 0.01 : 1);
        model_close(&m);
    }
}

static void a_block_of_zeros_gets_the_code_of_zero(void **state)
{
    (void)state;
    for (nd_state_kind kind = ND_STATE_BLOCKWISE8; kind <= ND_STATE_STATIC8; kind++) {
        model m = model_open(ND_ADAM);
        tensor *t = model_add(&m, (nd_first_order_hyper){ADAM, .lr = 1},
                              (layout){300, ND_F32, ND_F32, kind});
        memset(t->arrays[STATE + 1].host, 77, 300);
        model_step(&m);
        assert_true(get(t, ABSMAX, 0) == 0 && get(t, ABSMAX + 1, 0) == 0);
        for (int i = 0; i < 300; i++)
            assert_true(get(t, STATE, i) == 127 && get(t, STATE + 1, i) == 0);
        model_close(&m);
    }
}

static void a_tensor_past_two_to_the_31_steps_to_its_end(void **state)
{
    (void)state;
    const int64_t count = huge_count_or_skip(7), blocks = nd_ceil_div(count, ND_STATE_BLOCK);
    const double g = nd_bf16_to_f32(0x3f3f);
    const nd_first_order_hyper hyper = {PLAIN, .lr = 1, .momentum = 0.9};
    void *grad = device_filled(2 * count, 0x3f);
    const nd_step_tensor t = {
        count,
        ND_BF16,
        device_filled(2 * (count + 1), 0),
        .grad_dtype = ND_BF16,
        .grad = grad,
        .kind = ND_STATE_BLOCKWISE8,
        .step = 1,
        .hyper = &hyper,
        .blank = 1,
        .arrays = {device_filled(count, 0), [ND_SCALES] = device_filled(4 * blocks, 0)}};
    nd_step_verdict verdict;
    const nd_step_task task = {ND_SGD,
                               &t,
                               1,
                               .grad_scale = 1,
                               .check = true,
                               .verdict = device_filled(sizeof verdict, 0xff)};
    void *workspace =
        device_filled(nd_first_order_for(rig_device)->workspace(rig_device, &task), 0xff);
    assert_ok(nd_first_order_for(rig_device)->step(rig_stream, &task, workspace));
    copy_and_wait(&verdict, task.verdict, sizeof verdict);

    assert_near(verdict.grad_norm, g * sqrt((double)count), 1e-6);
    const int64_t places[] = {0, count / 2, count - 66, count - 65, count - 1};
    for (size_t i = 0; i < ND_COUNT(places); i++) {
        assert_true(device_element(ND_BF16, t.param, places[i]) == -g);
        assert_true(device_element(ND_U8, t.arrays[0], places[i]) == ND_CODE_OF_ONE);
        assert_true(device_element(ND_F32, t.arrays[ND_SCALES], places[i] / ND_STATE_BLOCK) == g);
    }
    assert_true(device_element(ND_BF16, t.param, count) == 0);
    void *const all[] = {t.param, grad, t.arrays[0], t.arrays[ND_SCALES], workspace, task.verdict};
    for (size_t i = 0; i < ND_COUNT(all); i++)
        device_free(all[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(first_steps),
        cmocka_unit_test(a_master_keeps_updates_that_bf16_would_lose),
        cmocka_unit_test(a_tiny_square_causes_no_jump),
        cmocka_unit_test(a_block_of_zeros_gets_the_code_of_zero),
        cmocka_unit_test(a_tensor_past_two_to_the_31_steps_to_its_end),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
