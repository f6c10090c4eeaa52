#include "tests/unit/mfac/rig.h"

test_random rig_random;

double get(const array *a, int64_t i)
{
    assert_true(i < a->count && a->host);
    return nd_load_real(a->dtype, a->host, i);
}

void set(array *a, int64_t i, double value)
{
    assert_true(i < a->count && a->host);
    nd_store_real(a->dtype, a->host, i, value);
}

static tensor open_tensor(layout l)
{
    tensor t = {array_or_none(l.dtype, l.count, false),
                array_or_none(ND_F32, l.master * l.count, false),
                array_or_none(l.grad_dtype, l.count, false)};
    for (int64_t i = 0; i < l.count; i++) {
        const float weight = (float)(2 * random_uniform(&rig_random) - 1);
        set(&t.param, i, weight);
        /* Some masters are stale, as if their parameter had been written. */
        if (l.master) set(&t.master, i, i % 5 ? weight : 3);
    }
    return t;
}

static nd_pattern pattern_of(const group *g)
{
    const settings s = g->settings;
    return s.block ? nd_pattern_of_density(g->count, s.block, s.density) : (nd_pattern){g->count};
}

group group_open(settings how, const layout *layouts, size_t count)
{
    group g = {how, .lr = 1e-3, .damp = 1e-6, .tensor_count = count};
    g.tensors = zeroed((int64_t)count, sizeof *g.tensors);
    for (size_t i = 0; i < count; i++) {
        g.tensors[i] = open_tensor(layouts[i]);
        g.count += layouts[i].count;
    }
    const nd_pattern pattern = pattern_of(&g);
    const nd_dtype dtype = how.bf16 ? ND_BF16 : ND_F32;
    g.entries = how.block ? nd_pattern_entries(&pattern) : g.count;
    g.values = array_or_none(dtype, how.m * g.entries, false);
    g.indices = array_or_none(ND_I16, how.block ? how.m * g.entries : 0, false);
    g.gram = array_or_none(ND_F64, how.m * how.m, false);
    g.error = array_or_none(dtype, how.block ? g.count : 0, false);
    array_clear(&g.error);
    return g;
}

group group_of(settings how, int64_t count)
{
    return group_open(how, &(layout){count, ND_F32, ND_F32}, 1);
}

void group_close(group *g)
{
    for (tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        array_close(&t->param);
        array_close(&t->master);
        array_close(&t->grad);
    }
    free(g->tensors);
    array_close(&g->values);
    array_close(&g->indices);
    array_close(&g->gram);
    array_close(&g->error);
}

uint16_t *indices_of(const group *g)
{
    return g->indices.host;
}

int64_t live_rows(const group *g)
{
    return ND_MIN(g->steps, g->settings.m);
}

uint64_t group_digest(const group *g)
{
    uint64_t digest = array_digest(array_digest(0, &g->values), &g->indices);
    digest = array_digest(array_digest(digest, &g->gram), &g->error);
    for (const tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++)
        digest = array_digest(array_digest(digest, &t->param), &t->master);
    return digest;
}

void draw_gradients(group *g, kind how)
{
    test_random same = {how == REPEATED ? g->steps % 2 : 0};
    const double multiple = 0.5 + random_uniform(&rig_random);
    for (tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        for (int64_t i = 0; i < t->grad.count; i++) {
            const double shared = 2 * random_uniform(&same) - 1;
            const double own = 2 * random_uniform(&rig_random) - 1;
            const double values[KINDS] = {own, multiple * shared + 1e-5 * own, shared,
                                          round(2 * own)};
            set(&t->grad, i, values[how]);
        }
    }
}

static nd_window send_window(const group *g, int64_t live)
{
    return (nd_window){g->settings.m,          live,
                       g->settings.block > 0,  pattern_of(g),
                       g->values.dtype,        array_send(&g->values),
                       array_send(&g->indices)};
}

static nd_mfac_group send_group(const group *g, int32_t number, nd_mfac_hyper *hyper)
{
    *hyper = (nd_mfac_hyper){g->lr, g->weight_decay, g->damp};
    nd_step_tensor *sent = zeroed((int64_t)g->tensor_count, sizeof *sent);
    for (size_t i = 0; i < g->tensor_count; i++) {
        const tensor *t = &g->tensors[i];
        sent[i] = (nd_step_tensor){t->param.count,         t->param.dtype, array_send(&t->param),
                                   array_send(&t->master), t->grad.dtype,  array_send(&t->grad),
                                   g->steps + 1,           hyper};
    }
    return (nd_mfac_group){.tensors = sent,
                           .count = g->tensor_count,
                           .number = number,
                           .window = send_window(g, ND_MIN(g->steps + 1, g->settings.m)),
                           .gram = array_send(&g->gram),
                           .error = array_send(&g->error)};
}

static void fetch_group(group *g)
{
    for (tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        array_fetch(&t->param);
        array_fetch(&t->master);
        assert_untouched(&t->grad);
    }
    array_fetch(&g->values);
    array_fetch(&g->indices);
    array_fetch(&g->gram);
    array_fetch(&g->error);
}

nd_step_verdict take_step(group *groups, size_t count, nd_grad_factors factors)
{
    nd_mfac_group *sent = zeroed((int64_t)count, sizeof *sent);
    nd_mfac_hyper *hypers = zeroed((int64_t)count, sizeof *hypers);
    for (size_t i = 0; i < count; i++)
        sent[i] = send_group(&groups[i], (int32_t)i, &hypers[i]);
    nd_step_verdict verdict = {factors};
    const nd_mfac_task task = {sent, count, device_filled(sizeof verdict, 0)};
    array workspace = array_open(ND_U8, (int64_t)nd_mfac_workspace(rig_device, &task));

    copy_and_wait(task.verdict, &verdict, sizeof verdict);
    assert_ok(nd_mfac_step(rig_stream, &task, workspace.device));
    copy_and_wait(&verdict, task.verdict, sizeof verdict);
    assert_true(verdict.refused == (verdict.minor != 0));

    device_free(task.verdict);
    free(hypers);
    array_fetch(&workspace);
    array_close(&workspace);
    for (size_t i = 0; i < count; i++) {
        fetch_group(&groups[i]);
        groups[i].steps += !verdict.minor;
        free((void *)sent[i].tensors);
    }
    free(sent);
    return verdict;
}

int32_t solve_fisher(group *g, int64_t vectors, array *x, array *y)
{
    const nd_fisher_task task = {send_window(g, live_rows(g)),
                                 g->damp,
                                 vectors,
                                 array_send(x),
                                 array_send(y),
                                 device_filled(sizeof(int32_t), g->count ? 0xff : 0)};
    array workspace = array_open(ND_U8, (int64_t)nd_fisher_workspace(rig_device, &task));

    int32_t minor;
    assert_ok(nd_fisher_solve(rig_stream, &task, workspace.device));
    copy_and_wait(&minor, task.minor, sizeof minor);

    device_free(task.minor);
    array_fetch(&workspace);
    array_close(&workspace);
    assert_untouched(&g->values);
    assert_untouched(&g->indices);
    assert_untouched(x);
    array_fetch(y);
    return minor;
}
