#include "tests/unit/optim/rig.h"

/* eps and the rates are large, so that a term out of place shows. */
#define COMMON .lr = 0.1, .percentile_clipping = 100
#define MOMENTS COMMON, .betas = {0.8, 0.9, 0.97}, .eps = 1e-3
#define RMSPROP COMMON, .alpha = 0.9, .eps = 1e-3

const variant variants[] = {
    {"sgd", ND_SGD, {COMMON, .dampening = 0.3}},
    {"sgd damped", ND_SGD, {COMMON, .momentum = 0.9, .dampening = 0.3}},
    {"sgd nesterov", ND_SGD, {COMMON, .momentum = 0.9, .nesterov = true}},
    {"adam", ND_ADAM, {MOMENTS}},
    {"adam amsgrad", ND_ADAM, {MOMENTS, .amsgrad = true}},
    {"adamw", ND_ADAMW, {MOMENTS, .decoupled_weight_decay = true}},
    {"rmsprop", ND_RMSPROP, {RMSPROP}},
    {"rmsprop momentum", ND_RMSPROP, {RMSPROP, .momentum = 0.7}},
    {"rmsprop centered", ND_RMSPROP, {RMSPROP, .centered = true}},
    {"rmsprop both", ND_RMSPROP, {RMSPROP, .momentum = 0.7, .centered = true}},
    {"adagrad", ND_ADAGRAD, {COMMON, .eps = 1e-3, .lr_decay = 0.2}},
    {"lion", ND_LION, {COMMON, .betas = {0.8, 0.95}}},
    {"lamb", ND_LAMB, {MOMENTS, .max_unorm = 0.4}},
    {"lars", ND_LARS, {COMMON, .momentum = 0.9, .max_unorm = 0.3}},
    {"ademamix", ND_ADEMAMIX, {MOMENTS, .alpha = 5}},
    {"ademamix scheduled", ND_ADEMAMIX, {MOMENTS, .alpha = 5, .t_alpha = 2, .t_beta3 = 3}},
};
const size_t variant_count = ND_COUNT(variants);

const variant *variant_named(const char *name)
{
    size_t i = 0;
    while (strcmp(variants[i].name, name))
        assert_true(++i < variant_count);
    return &variants[i];
}

double get(const tensor *t, int which, int64_t i)
{
    return nd_load_real(t->arrays[which].dtype, t->arrays[which].host, i);
}

void set(tensor *t, int which, int64_t i, double value)
{
    nd_store_real(t->arrays[which].dtype, t->arrays[which].host, i, value);
}

model model_open(nd_algorithm algorithm)
{
    return (model){.task = {.algorithm = algorithm, .grad_scale = 1, .check = true},
                   .random = {algorithm}};
}

void model_close(model *m)
{
    for (size_t i = 0; i < m->task.count; i++)
        for (int which = 0; which < ARRAYS; which++)
            array_close(&m->tensors[i].arrays[which]);
    free(m->tensors);
}

/* State arrays that are not in use hold NaN, which spreads if it is read. */
static void open_state(tensor *t, nd_algorithm algorithm)
{
    const layout l = t->layout;
    const bool coded = l.kind != ND_STATE_FP32;
    const int64_t blocks = nd_ceil_div(l.count, ND_STATE_BLOCK);
    const int64_t scales = l.kind == ND_STATE_STATIC8 ? ND_MIN(blocks, 1) : coded * blocks;
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++) {
        t->arrays[STATE + i] = array_or_none(coded ? ND_U8 : ND_F32, l.count, l.paged);
        t->arrays[ABSMAX + i] = array_or_none(ND_F32, scales, l.paged);
        if (!(nd_state_arrays_in_use(algorithm, &t->hyper) >> i & 1)) continue;
        array_clear(&t->arrays[STATE + i]);
        array_clear(&t->arrays[ABSMAX + i]);
    }
    t->arrays[HISTORY] = array_or_none(ND_F32, ND_HISTORY_LENGTH, l.paged);
}

tensor *model_add(model *m, nd_first_order_hyper hyper, layout shape)
{
    tensor *grown = realloc(m->tensors, (m->task.count + 1) * sizeof *grown);
    if (!grown) abort();
    m->tensors = grown;
    tensor *t = &grown[m->task.count++];
    *t = (tensor){shape, hyper};
    t->arrays[PARAM] = array_or_none(shape.dtype, shape.count, false);
    t->arrays[MASTER] = array_or_none(ND_F32, shape.master * shape.count, shape.paged);
    t->arrays[GRAD] = array_or_none(shape.grad_dtype, shape.count, shape.paged);
    array_clear(&t->arrays[GRAD]);
    open_state(t, m->task.algorithm);
    for (int64_t i = 0; i < shape.count; i++) {
        const float weight = (float)(2 * random_uniform(&m->random) - 1);
        set(t, PARAM, i, weight);
        if (shape.master) set(t, MASTER, i, weight);
    }
    return t;
}

void model_add_every_layout(model *m, nd_first_order_hyper hyper, int64_t count, bool paged)
{
    static const layout types[] = {{.dtype = ND_F32},
                                   {.dtype = ND_F16},
                                   {.dtype = ND_BF16},
                                   {.dtype = ND_F16, .master = true},
                                   {.dtype = ND_BF16, .master = true}};
    static const nd_dtype grad_types[] = {ND_F32, ND_F16, ND_BF16, ND_F64};
    for (size_t i = 0; i < ND_COUNT(types); i++) {
        for (nd_state_kind kind = ND_STATE_FP32; kind <= ND_STATE_STATIC8; kind++) {
            const nd_dtype grad_dtype = grad_types[random_below(&m->random, ND_COUNT(grad_types))];
            model_add(m, hyper,
                      (layout){count + (int64_t)i, types[i].dtype, grad_dtype, kind,
                               types[i].master, paged});
        }
    }
}

void model_draw_gradients(model *m, double size)
{
    static const double scales[] = {0, 1, 1, 1, 0.1, 1e-2, 1e-4, 1e-7};
    for (tensor *t = m->tensors; t < m->tensors + m->task.count; t++) {
        for (int64_t i = 0; i < t->layout.count; i++) {
            const double scale = scales[random_below(&m->random, ND_COUNT(scales))];
            set(t, GRAD, i, size * scale * (2 * random_uniform(&m->random) - 1));
        }
    }
}

static nd_step_tensor send_tensor(const tensor *t)
{
    const array *a = t->arrays;
    for (int which = 0; which < ARRAYS; which++)
        array_send(&a[which]);
    return (nd_step_tensor){.count = t->layout.count,
                            .step = t->steps + 1,
                            .hyper = &t->hyper,
                            .dtype = t->layout.dtype,
                            .param = a[PARAM].device,
                            .master = a[MASTER].device,
                            .grad_dtype = t->layout.grad_dtype,
                            .grad = a[GRAD].device,
                            .kind = t->layout.kind,
                            .blank = t->steps ? 0 : 1 | 1 << ND_HISTORY,
                            .arrays = {a[STATE].device, a[STATE + 1].device, a[STATE + 2].device,
                                       a[ABSMAX].device, a[ABSMAX + 1].device, a[ABSMAX + 2].device,
                                       a[HISTORY].device}};
}

static void fetch_array(array *a, bool read_only)
{
    if (read_only)
        assert_untouched(a);
    else
        array_fetch(a);
}

static void fetch_tensor(tensor *t, nd_algorithm algorithm)
{
    const unsigned in_use = nd_state_arrays_in_use(algorithm, &t->hyper);
    array_fetch(&t->arrays[PARAM]);
    array_fetch(&t->arrays[MASTER]);
    assert_untouched(&t->arrays[GRAD]);
    fetch_array(&t->arrays[HISTORY], t->hyper.percentile_clipping == 100);
    for (int i = 0; i < ND_MAX_STATE_ARRAYS; i++) {
        fetch_array(&t->arrays[STATE + i], !(in_use >> i & 1));
        fetch_array(&t->arrays[ABSMAX + i], !(in_use >> i & 1));
    }
}

static nd_step_verdict run_pass(model *m, bool steps)
{
    const nd_first_order_kernels *kernels = nd_first_order_for(rig_device);
    nd_step_task task = m->task;
    nd_step_tensor *sent = zeroed((int64_t)task.count, sizeof *sent);
    for (size_t i = 0; i < task.count; i++)
        sent[i] = send_tensor(&m->tensors[i]);
    array found = array_open(ND_U8, sizeof(nd_step_verdict));
    task.tensors = sent;
    task.only_measures = !steps;
    task.verdict = found.device;
    array workspace = array_or_none(ND_U8, (int64_t)kernels->workspace(rig_device, &task), false);
    assert_ok(kernels->step(rig_stream, &task, workspace.device));

    array_fetch(&found);
    const bool judged = task.check || task.clip_norm > 0;
    const nd_step_verdict verdict =
        judged ? *(nd_step_verdict *)found.host : (nd_step_verdict){.non_finite = -1};
    assert_true(verdict.refused == (verdict.non_finite >= 0));
    array_close(&found);
    array_fetch(&workspace);
    array_close(&workspace);
    for (size_t i = 0; i < task.count; i++) {
        fetch_tensor(&m->tensors[i], task.algorithm);
        m->tensors[i].steps += steps && verdict.non_finite < 0;
    }
    free(sent);
    return verdict;
}

nd_step_verdict model_step(model *m)
{
    return run_pass(m, true);
}

nd_step_verdict model_measure(model *m)
{
    return run_pass(m, false);
}

uint64_t model_digest(const model *m)
{
    uint64_t digest = 0;
    for (const tensor *t = m->tensors; t < m->tensors + m->task.count; t++)
        for (int which = 0; which < ARRAYS; which++)
            if (which != GRAD) digest = array_digest(digest, &t->arrays[which]);
    return digest;
}
