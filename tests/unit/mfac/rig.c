#include "tests/unit/mfac/rig.h"

#include "kernels/cholesky/cholesky.h"

enum { NAN_BYTE = 0xff, GUARD_BYTES = 256 };

nd_device *rig_device;
nd_stream *rig_stream;
test_random rig_random;

int rig_start(void **state)
{
    (void)state;
    assert_ok(nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &rig_device));
    assert_ok(rig_device->open_stream(rig_device, &rig_stream));
    assert_ok(nd_cholesky_for(rig_device)->prepare(rig_stream));
    return 0;
}

int rig_stop(void **state)
{
    (void)state;
    rig_device->close_stream(rig_stream);
    rig_device->close(rig_device);
    return 0;
}

void *zeroed(int64_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory) abort();
    return memory;
}

static size_t bytes_of(const mirror *a)
{
    return a->count * nd_dtype_size(a->dtype);
}

/* Under a sanitizer an array ends where its data does, so that stray reads are caught too. */
static size_t extent(const mirror *a)
{
    return bytes_of(a) + (test_small() ? 0 : GUARD_BYTES);
}

mirror open_array(nd_dtype dtype, int64_t count)
{
    mirror a = {dtype, count};
    if (!count) return a;
    a.host = zeroed((int64_t)extent(&a), 1);
    memset(a.host, NAN_BYTE, extent(&a));
    assert_ok(rig_device->alloc(rig_device, extent(&a), &a.device));
    return a;
}

void close_array(mirror *a)
{
    if (a->count) rig_device->free(rig_device, a->device);
    free(a->host);
}

static void *send_array(const mirror *a)
{
    if (a->count) assert_ok(nd_stream_copy(rig_stream, a->device, a->host, extent(a)));
    return a->device;
}

static void fetch_array(mirror *a, bool read_only)
{
    if (!a->count) return;
    uint8_t *fetched = zeroed((int64_t)extent(a), 1);
    assert_ok(nd_stream_copy(rig_stream, fetched, a->device, extent(a)));
    assert_ok(nd_stream_wait(rig_stream));
    const size_t from = read_only ? 0 : bytes_of(a);
    assert_true(!memcmp(fetched + from, a->host + from, extent(a) - from));
    free(a->host);
    a->host = fetched;
}

double get(const mirror *a, int64_t i)
{
    assert_true(i < a->count && a->host);
    return nd_load_real(a->dtype, a->host, i);
}

void set(mirror *a, int64_t i, double value)
{
    assert_true(i < a->count && a->host);
    nd_store_real(a->dtype, a->host, i, value);
}

static tensor open_tensor(layout l)
{
    tensor t = {open_array(l.dtype, l.count), open_array(ND_F32, l.master * l.count),
                open_array(l.grad_dtype, l.count)};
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
    g.slots = how.block ? nd_pattern_slots(&pattern) : g.count;
    g.values = open_array(dtype, how.m * g.slots);
    g.indices = open_array(ND_I16, how.block ? how.m * g.slots : 0);
    g.gram = open_array(ND_F64, how.m * how.m);
    g.error = open_array(dtype, how.block ? g.count : 0);
    for (int64_t i = 0; i < g.error.count; i++)
        set(&g.error, i, 0);
    return g;
}

group group_of(settings how, int64_t count)
{
    return group_open(how, &(layout){count, ND_F32, ND_F32}, 1);
}

void group_close(group *g)
{
    for (tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        close_array(&t->param);
        close_array(&t->master);
        close_array(&t->grad);
    }
    free(g->tensors);
    close_array(&g->values);
    close_array(&g->indices);
    close_array(&g->gram);
    close_array(&g->error);
}

uint16_t *indices_of(const group *g)
{
    return (uint16_t *)g->indices.host;
}

int64_t live_rows(const group *g)
{
    return ND_MIN(g->steps, g->settings.m);
}

static uint64_t digest_on(uint64_t digest, const mirror *a)
{
    for (size_t i = 0; i < bytes_of(a); i++)
        digest = (digest ^ a->host[i]) * 0x100000001b3; /* FNV-1a */
    return digest;
}

uint64_t group_digest(const group *g)
{
    uint64_t digest = digest_on(digest_on(0xcbf29ce484222325, &g->values), &g->indices);
    digest = digest_on(digest_on(digest, &g->gram), &g->error);
    for (const tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++)
        digest = digest_on(digest_on(digest, &t->param), &t->master);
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
                       g->values.dtype,        send_array(&g->values),
                       send_array(&g->indices)};
}

static nd_mfac_group send_group(const group *g)
{
    nd_target *targets = zeroed((int64_t)g->tensor_count, sizeof *targets);
    for (size_t i = 0; i < g->tensor_count; i++) {
        const tensor *t = &g->tensors[i];
        targets[i] = (nd_target){t->param.count,         t->param.dtype, send_array(&t->param),
                                 send_array(&t->master), t->grad.dtype,  send_array(&t->grad)};
    }
    return (nd_mfac_group){.targets = targets,
                           .count = g->tensor_count,
                           .step = g->steps + 1,
                           .lr = g->lr,
                           .weight_decay = g->weight_decay,
                           .damp = g->damp,
                           .window = send_window(g, ND_MIN(g->steps + 1, g->settings.m)),
                           .gram = send_array(&g->gram),
                           .error = send_array(&g->error)};
}

static void fetch_group(group *g)
{
    for (tensor *t = g->tensors; t < g->tensors + g->tensor_count; t++) {
        fetch_array(&t->param, false);
        fetch_array(&t->master, false);
        fetch_array(&t->grad, true);
    }
    fetch_array(&g->values, false);
    fetch_array(&g->indices, false);
    fetch_array(&g->gram, false);
    fetch_array(&g->error, false);
}

nd_mfac_verdict take_step(group *groups, size_t count, nd_grad_factors factors)
{
    nd_mfac_group *sent = zeroed((int64_t)count, sizeof *sent);
    for (size_t i = 0; i < count; i++)
        sent[i] = send_group(&groups[i]);
    const nd_mfac_task task = {sent, count, factors};
    mirror workspace = open_array(ND_U8, (int64_t)nd_mfac_workspace(rig_device, &task));
    assert_non_null(workspace.device);

    nd_mfac_verdict verdict;
    assert_ok(nd_mfac_step(rig_stream, &task, send_array(&workspace), &verdict));

    fetch_array(&workspace, false);
    close_array(&workspace);
    for (size_t i = 0; i < count; i++) {
        fetch_group(&groups[i]);
        groups[i].steps += !verdict.minor;
        free((void *)sent[i].targets);
    }
    free(sent);
    return verdict;
}

nd_mfac_verdict solve_fisher(group *g, int64_t vectors, mirror *x, mirror *y)
{
    const nd_fisher_task task = {send_window(g, live_rows(g)), g->damp, vectors, send_array(x),
                                 send_array(y)};
    mirror workspace = open_array(ND_U8, (int64_t)nd_fisher_workspace(rig_device, &task));
    assert_non_null(workspace.device);

    nd_mfac_verdict verdict;
    assert_ok(nd_fisher_solve(rig_stream, &task, send_array(&workspace), &verdict));

    fetch_array(&workspace, false);
    close_array(&workspace);
    fetch_array(&g->values, true);
    fetch_array(&g->indices, true);
    fetch_array(x, true);
    fetch_array(y, false);
    return verdict;
}
