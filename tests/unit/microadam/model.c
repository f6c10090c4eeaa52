#include "tests/unit/microadam/model.h"

model model_open(window_shape shape)
{
    return (model){shape, {1, 1}, .random = {shape.topk_block}};
}

void model_close(model *m)
{
    for (tensor *t = m->tensors; t < m->tensors + m->count; t++) {
        array *arrays[] = {&t->param, &t->master, &t->grad, &t->indices, &t->values};
        for (size_t i = 0; i < ND_COUNT(arrays); i++)
            array_close(arrays[i]);
        packed_codes_close(&t->error);
        plain_adam_close(&t->plain);
    }
    free(m->tensors);
}

tensor *model_add(model *m, layout l, settings s)
{
    tensor *grown = realloc(m->tensors, (m->count + 1) * sizeof *grown);
    if (!grown) abort();
    m->tensors = grown;
    const nd_dtype arithmetic = l.dtype == ND_BF16 && !l.master ? ND_BF16 : ND_F32;
    const plain_adam plain = plain_adam_open(m->shape, arithmetic, l.count, l.quant_block);
    tensor *t = &grown[m->count++];
    *t = (tensor){.settings = s,
                  .param = array_open(l.dtype, l.count),
                  .master = array_open(ND_F32, l.master * l.count),
                  .grad = array_open(l.grad_dtype, l.count),
                  .indices = array_open(ND_I16, m->shape.window * plain.entries),
                  .values = array_open(ND_BF16, m->shape.window * plain.entries),
                  .error = packed_codes_open(&plain.error),
                  .plain = plain};
    array_clear(&t->error.codes);
    array_clear(&t->error.lo);
    array_clear(&t->error.hi);
    array_draw(&t->param, NORMAL, &m->random);
    /* Every seventh master is stale, as if someone had written the parameter. */
    for (int64_t i = 0; i < t->master.count; i++)
        set(&t->master, i, get(&t->param, i) * (i % 7 ? 1.0001 : 2));
    return t;
}

void model_draw_gradients(model *m, filling kind)
{
    for (size_t i = 0; i < m->count; i++)
        array_draw(&m->tensors[i].grad, kind, &m->random);
}

static nd_step_tensor send_tensor(tensor *t, nd_microadam_hyper *hyper)
{
    const settings *s = &t->settings;
    *hyper =
        (nd_microadam_hyper){s->lr, {s->betas[0], s->betas[1]}, s->eps, s->weight_decay, s->alpha};
    return (nd_step_tensor){t->param.count,
                            t->param.dtype,
                            array_send(&t->param),
                            t->master.count ? array_send(&t->master) : NULL,
                            t->grad.dtype,
                            array_send(&t->grad),
                            .step = t->steps + 1,
                            .hyper = hyper,
                            .quant_block = t->plain.error.block,
                            .arrays = {array_send(&t->values), array_send(&t->indices),
                                       array_send(&t->error.codes), array_send(&t->error.lo),
                                       array_send(&t->error.hi)}};
}

void model_step(model *m)
{
    const nd_microadam_kernels *kernels = nd_microadam_for(rig_device);
    nd_step_tensor *sent = zeroed((int64_t)m->count, sizeof *sent);
    nd_microadam_hyper *hypers = zeroed((int64_t)m->count, sizeof *hypers);
    for (size_t i = 0; i < m->count; i++) {
        sent[i] = send_tensor(&m->tensors[i], &hypers[i]);
        m->tensors[i].steps += !m->refused;
    }
    array verdict = array_open(ND_U8, sizeof(nd_step_verdict));
    *(nd_step_verdict *)verdict.host = (nd_step_verdict){m->factors, m->refused};
    const nd_microadam_task task = {sent,
                                    m->count,
                                    m->shape.window,
                                    m->shape.topk_block,
                                    m->shape.density,
                                    array_send(&verdict)};
    array workspace = array_open(ND_U8, (int64_t)kernels->workspace(rig_device, &task));
    array_clear(&workspace); /* for ranges, zeros are the poison */
    assert_ok(kernels->step(rig_stream, &task, array_send(&workspace)));
    free(sent);
    free(hypers);
    assert_untouched(&verdict);
    array_close(&verdict);
    array_fetch(&workspace);
    array_close(&workspace);
    for (tensor *t = m->tensors; t < m->tensors + m->count; t++) {
        array *arrays[] = {&t->param,       &t->master,   &t->indices, &t->values,
                           &t->error.codes, &t->error.lo, &t->error.hi};
        for (size_t i = 0; i < ND_COUNT(arrays); i++)
            array_fetch(arrays[i]);
        assert_untouched(&t->grad);
    }
}

typedef struct {
    float weight;
    double slack;
} forecast;

static array *weights_of(tensor *t)
{
    return t->master.count ? &t->master : &t->param;
}

static double epsilon_of(nd_dtype dtype)
{
    return dtype == ND_BF16 ? 0x1p-7 : dtype == ND_F16 ? 0x1p-10 : 0x1p-23;
}

static forecast *foresee(tensor *t, nd_grad_factors factors)
{
    const int64_t count = t->param.count;
    const settings *s = &t->settings;
    const nd_dtype dtype = weights_of(t)->dtype;
    float *grads = zeroed(count, sizeof *grads), *updates = zeroed(count, sizeof *updates);
    double *sizes = zeroed(count, sizeof *sizes);
    forecast *out = zeroed(count, sizeof *out);
    for (int64_t i = 0; i < count; i++)
        grads[i] = get(&t->grad, i) * factors.unscale * factors.clip;
    plain_adam_step(&t->plain, s, grads, updates, sizes);
    for (int64_t i = 0; i < count; i++) {
        float weight = get(weights_of(t), i);
        if (nd_round_to(t->param.dtype, weight) != get(&t->param, i)) weight = get(&t->param, i);
        weight = nd_round_to(dtype, weight * (float)(1 - s->lr * s->weight_decay));
        weight = nd_round_to(dtype, fmaf(-(float)s->lr, updates[i], weight));
        const double of_update = s->lr * sizes[i] * (2e-6 + 2 * epsilon_of(t->plain.arithmetic));
        const double of_weight = epsilon_of(dtype) * fmax(fabsf(weight), 0x1p-14);
        out[i] = (forecast){weight, sizes[i] ? of_update + of_weight : 0};
    }
    free(grads);
    free(updates);
    free(sizes);
    return out;
}

static void compare(tensor *t, const forecast *wanted)
{
    const plain_adam *plain = &t->plain;
    for (int64_t entry = 0; entry < t->indices.count; entry++) {
        const bool live = entry / plain->entries < t->steps;
        assert_int_equal(((const uint16_t *)t->indices.host)[entry],
                         live ? plain->positions[entry] % plain->shape.topk_block : UINT16_MAX);
        assert_same("values", entry, get(&t->values, entry), live ? plain->values[entry] : NAN);
    }
    assert_codes_equal(&t->error, &plain->error);
    int64_t unequal = 0;
    for (int64_t i = 0; i < t->param.count; i++) {
        const float weight = get(weights_of(t), i);
        assert_near(weight, wanted[i].weight, wanted[i].slack);
        assert_same("param", i, get(&t->param, i), nd_round_to(t->param.dtype, weight));
        unequal += weight != wanted[i].weight;
    }
    /* The slack alone would let an update through that was never rounded to bf16. */
    if (plain->arithmetic == ND_BF16) assert_at_most(unequal, 2 + 1e-3 * t->param.count);
}

void model_step_and_compare(model *m)
{
    const size_t count = m->count;
    forecast **wanted = (forecast **)zeroed((int64_t)count, sizeof *wanted);
    for (size_t i = 0; i < count; i++)
        wanted[i] = foresee(&m->tensors[i], m->factors);
    model_step(m);
    for (size_t i = 0; i < count; i++) {
        compare(&m->tensors[i], wanted[i]);
        free(wanted[i]);
    }
    free((void *)wanted);
}
