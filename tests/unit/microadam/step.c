/* MicroAdam's step against the reference, and on input that the reference cannot follow. */
#include "tests/unit/microadam/model.h"

/* The rates are large, so that a term out of place shows. */
static const settings plain = {0.3, {0.8, 0.95}, 1e-3};
static const settings with_all = {0.3, {0.9, 0.999}, 1e-8, .weight_decay = 0.2, .alpha = 0.3};

static const layout types[] = {{.dtype = ND_BF16, .grad_dtype = ND_BF16},
                               {.dtype = ND_F32, .grad_dtype = ND_F32},
                               {.dtype = ND_F16, .grad_dtype = ND_F16},
                               {.dtype = ND_BF16, .grad_dtype = ND_F64, .master = true},
                               {.dtype = ND_F16, .grad_dtype = ND_BF16, .master = true},
                               {.dtype = ND_BF16, .grad_dtype = ND_F32}};

static layout sized(size_t type, int64_t count, int64_t quant_block)
{
    layout l = types[type % ND_COUNT(types)];
    l.count = count;
    l.quant_block = quant_block;
    return l;
}

static void run_and_close(model *m, int steps, filling kind)
{
    for (int i = 0; i < steps; i++) {
        model_draw_gradients(m, kind);
        model_step_and_compare(m);
    }
    model_close(m);
}

static void follows_the_reference_at_the_defaults(void **state)
{
    (void)state;
    model m = model_open((window_shape){10, 29056, 0.01});
    model_add(&m, sized(0, 100100, 100000), (settings){1e-2, {0.9, 0.999}, 1e-8});
    model_add(&m, sized(1, 1024, 100000), plain);
    run_and_close(&m, 12, NORMAL);
}

static void follows_it_for_every_type_and_filling(void **state)
{
    (void)state;
    for (filling kind = 0; kind < FILLINGS; kind++) {
        model m = model_open((window_shape){3, 2501, 0.03});
        m.factors = (nd_grad_factors){1.0f / 3, 0.7f};
        for (size_t i = 0; i < 2 * ND_COUNT(types); i++)
            model_add(&m, sized(i / 2, 2990 + (int64_t)i, 64), i % 2 ? with_all : plain);
        run_and_close(&m, 4, kind);
    }
}

static void follows_it_for_any_blocks(void **state)
{
    (void)state;
    static const struct {
        window_shape shape;
        int64_t count, quant_block;
    } cases[] = {{{1, 1, 0.5}, 301, 1},           {{2, 7, 0.3}, 8203, 3},
                 {{2, 128, 1}, 8320, 32},         {{2, 1001, 0.02}, 9009, 33},
                 {{27, 300, 0.2}, 700, 7},        {{2, 8192, 0.2}, 16384, 8192},
                 {{2, 65536, 0.03}, 65601, 9999}, {{2, 40001, 0.7}, 41001, INT64_MAX}};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        model m = model_open(cases[i].shape);
        for (size_t type = 0; type < 2; type++)
            model_add(&m, sized(type, cases[i].count, cases[i].quant_block),
                      (i + type) % 2 ? with_all : plain);
        run_and_close(&m, cases[i].shape.window + 2, NORMAL);
    }
}

static void steps_many_tensors_each_at_its_own_step(void **state)
{
    (void)state;
    model m = model_open((window_shape){2, 16, 0.2});
    model_add(&m, sized(0, 0, 4), plain);
    model_step_and_compare(&m);
    for (size_t i = 1; i <= 525; i++) {
        model_add(&m, sized(i, (int64_t)(i % 5 * (i % 11)), (int64_t)(1 + i % 9)),
                  i % 4 ? plain : with_all);
        if (i != 10 && i != 20) continue;
        model_draw_gradients(&m, NORMAL);
        model_step_and_compare(&m);
    }
    run_and_close(&m, 1, NORMAL);
}

static void takes_zero_for_eps_and_the_betas(void **state)
{
    (void)state;
    model m = model_open((window_shape){3, 100, 0.2});
    for (size_t i = 0; i < 8; i++)
        model_add(&m, sized(i % 2, 500, 32), (settings){0.1, {i & 2 ? 0.9 : 0, i & 4 ? 0.9 : 0}});
    model_draw_gradients(&m, ZEROS);
    model_step_and_compare(&m);
    run_and_close(&m, 4, NORMAL);
}

static void assert_finite(const array *a)
{
    for (int64_t i = 0; i < a->count; i++)
        assert_true(isfinite(get(a, i)));
}

/* Their squares, their sums with the error and their ranges all leave f32. */
static void stays_finite_with_huge_and_tiny_gradients(void **state)
{
    (void)state;
    static const double sizes[] = {3.3e38, 1e19, 1e-22, 1e-30, 1e-40};
    model m = model_open((window_shape){3, 100, 0.1});
    for (size_t i = 0; i < 4 * ND_COUNT(sizes); i++)
        model_add(&m, sized(i % 2, 300, 32),
                  (settings){1e-3, {0.9, 0.999}, .alpha = i & 2 ? 1e-10 : 0});
    for (int step = 0; step < 6; step++) {
        for (size_t i = 0; i < m.count; i++)
            for (int k = 0; k < 300; k++)
                set(&m.tensors[i].grad, k, sizes[i / 4] * (2 * random_uniform(&m.random) - 1));
        model_step(&m);
    }
    for (const tensor *t = m.tensors; t < m.tensors + m.count; t++) {
        assert_finite(&t->param);
        assert_finite(&t->values);
        assert_finite(&t->error.lo);
        assert_finite(&t->error.hi);
    }
    model_close(&m);
}

static void a_nan_spoils_only_the_weight_that_it_is_for(void **state)
{
    (void)state;
    model m = model_open((window_shape){2, 3000, 0.01});
    for (size_t type = 0; type < 2; type++) {
        tensor *t = model_add(&m, sized(type, 5000, 64), with_all);
        array_draw(&t->grad, NORMAL, &m.random);
        set(&t->grad, 17, NAN);
        set(&t->grad, 4000, -INFINITY);
    }
    for (int step = 0; step < 3; step++)
        model_step(&m);
    for (const tensor *t = m.tensors; t < m.tensors + m.count; t++) {
        for (int64_t i = 0; i < t->param.count; i++)
            assert_true(i == 17 ? isnan(get(&t->param, i)) : isfinite(get(&t->param, i)));
        assert_finite(&t->error.lo);
        assert_finite(&t->error.hi);
    }
    model_close(&m);
}

static void passes_over_indices_outside_their_blocks(void **state)
{
    (void)state;
    model m = model_open((window_shape){4, 1000, 0.05});
    tensor *t = model_add(&m, sized(1, 8500, 64), plain);
    model_draw_gradients(&m, NORMAL);
    model_step_and_compare(&m);
    uint16_t *indices = t->indices.host;
    const int64_t entries = t->plain.entries;
    for (int64_t entry = 0; entry < entries; entry++)
        indices[entry] = entry % 2 ? UINT16_MAX : entry < 8 * 50L ? 1000 : 500;
    /* With nothing new either, no weight may move. */
    array_clear(&t->grad);
    array_clear(&t->error.lo);
    array_clear(&t->error.hi);
    float *before = memcpy(zeroed(t->param.count, sizeof *before), t->param.host,
                           t->param.count * sizeof *before);
    model_step(&m);
    for (int64_t i = 0; i < t->param.count; i++)
        assert_same("param", i, get(&t->param, i), before[i]);

    /* Out of order and repeated, they may spoil the result but not the guard zones. That is a race,
     * and no state with such indices is imported, so it is kept from the sanitizers. */
    for (int64_t entry = 0; entry < 2 * entries && !test_small(); entry++)
        indices[entry] = (uint16_t)random_below(&m.random, 1100);
    model_step(&m);
    assert_finite(&t->param);
    free(before);
    model_close(&m);
}

static uint64_t digest_of(const tensor *t)
{
    const array *all[] = {&t->param,       &t->master,   &t->indices, &t->values,
                          &t->error.codes, &t->error.lo, &t->error.hi};
    uint64_t digest = 0;
    for (size_t i = 0; i < ND_COUNT(all); i++)
        digest = array_digest(digest, all[i]);
    return digest;
}

static void a_refused_step_writes_nothing(void **state)
{
    (void)state;
    model m = model_open((window_shape){3, 1000, 0.01});
    const tensor *t = model_add(&m, sized(0, 20001, 700), with_all);
    for (int i = 0; i < 4; i++) {
        model_draw_gradients(&m, NORMAL);
        const uint64_t before = digest_of(t);
        m.refused = true;
        model_step(&m);
        assert_int_equal(digest_of(t), before);
        m.refused = false;
        model_step_and_compare(&m);
    }
    model_close(&m);
}

static void reaches_past_two_billion_elements(void **state)
{
    (void)state;
    enum { TAIL = 65, BLOCK = 65536 };
    const int64_t count = huge_count_or_skip(6), head = count - TAIL, blocks = head / BLOCK + 1;
    /* The tail is a block of its own in both senses, and so steps as a small tensor does. */
    model m = model_open((window_shape){1, BLOCK, 1e-9});
    tensor *t = model_add(&m, sized(0, TAIL, BLOCK), with_all);
    model_draw_gradients(&m, NORMAL);
    uint16_t *param = device_filled(2 * count, 0), *grad = device_filled(2 * count, 0);
    copy_and_wait(param + head, t->param.host, TAIL * sizeof *param);
    copy_and_wait(grad + head, t->grad.host, TAIL * sizeof *grad);
    model_step_and_compare(&m);

    const settings *s = &t->settings;
    const nd_microadam_hyper hyper = {
        s->lr, {s->betas[0], s->betas[1]}, s->eps, s->weight_decay, s->alpha};
    uint8_t *codes = device_filled(count / 2 + 1, 0);
    uint16_t *values = device_filled(2 * blocks, 0), *indices = device_filled(2 * blocks, 0);
    uint16_t *lo = device_filled(2 * blocks, 0), *hi = device_filled(2 * blocks, 0);
    const nd_step_tensor huge = {count,
                                 ND_BF16,
                                 param,
                                 NULL,
                                 ND_BF16,
                                 grad,
                                 1,
                                 &hyper,
                                 .quant_block = BLOCK,
                                 .arrays = {values, indices, codes, lo, hi}};
    nd_step_verdict *verdict = device_filled(sizeof *verdict, 0);
    copy_and_wait(&verdict->factors, &m.factors, sizeof m.factors);
    const nd_microadam_task task = {&huge, 1, 1, BLOCK, m.shape.density, verdict};
    const nd_microadam_kernels *kernels = nd_microadam_for(rig_device);
    void *workspace = device_filled(kernels->workspace(rig_device, &task), 0);
    assert_ok(kernels->step(rig_stream, &task, workspace));

    const struct {
        const void *tail;
        const array *wanted;
    } ends[] = {{param + head, &t->param},           {codes + head / 2, &t->error.codes},
                {lo + blocks - 1, &t->error.lo},     {hi + blocks - 1, &t->error.hi},
                {indices + blocks - 1, &t->indices}, {values + blocks - 1, &t->values}};
    for (size_t i = 0; i < ND_COUNT(ends); i++) {
        uint16_t found[TAIL];
        const size_t bytes = ends[i].wanted->count * nd_dtype_size(ends[i].wanted->dtype);
        copy_and_wait(found, ends[i].tail, bytes);
        assert_memory_equal(found, ends[i].wanted->host, bytes);
    }
    void *owned[] = {param, grad, codes, lo, hi, indices, values, workspace, verdict};
    for (size_t i = 0; i < ND_COUNT(owned); i++)
        device_free(owned[i]);
    model_close(&m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(follows_the_reference_at_the_defaults),
        cmocka_unit_test(follows_it_for_every_type_and_filling),
        cmocka_unit_test(follows_it_for_any_blocks),
        cmocka_unit_test(steps_many_tensors_each_at_its_own_step),
        cmocka_unit_test(takes_zero_for_eps_and_the_betas),
        cmocka_unit_test(stays_finite_with_huge_and_tiny_gradients),
        cmocka_unit_test(a_nan_spoils_only_the_weight_that_it_is_for),
        cmocka_unit_test(passes_over_indices_outside_their_blocks),
        cmocka_unit_test(a_refused_step_writes_nothing),
        cmocka_unit_test(reaches_past_two_billion_elements),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
