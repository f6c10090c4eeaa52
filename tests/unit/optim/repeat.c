/* The same task gives the same bits. The rig sends all state anew for each step, into memory that
 * differs from run to run, so every run here is also one resumed from saved state. */
#include <pthread.h>
#include <stdatomic.h>

#include "tests/unit/optim/rig.h"

static uint64_t digest_of_run(const char *name, bool paged)
{
    const variant *v = variant_named(name);
    nd_first_order_hyper hyper = v->hyper;
    hyper.max_unorm = 0.1;
    hyper.percentile_clipping = 5;
    model m = model_open(v->algorithm);
    m.task.clip_norm = 1;
    for (nd_state_kind kind = ND_STATE_FP32; kind <= ND_STATE_STATIC8; kind++)
        model_add(&m, hyper,
                  (layout){test_small() ? 8200 : 300001, ND_BF16, ND_F32, kind, true, paged});
    uint64_t norms = 0, norm;
    for (int step = 0; step < 2; step++) {
        model_draw_gradients(&m, 1 + step);
        const nd_step_verdict verdict = model_step(&m);
        assert_true(verdict.non_finite == -1 && verdict.grad_norm > 1);
        memcpy(&norm, &verdict.grad_norm, sizeof norm);
        norms ^= norm;
    }
    const uint64_t digest = model_digest(&m);
    model_close(&m);
    return digest ^ norms;
}

static void paging_changes_nothing(void **state)
{
    (void)state;
    assert_int_equal(digest_of_run("ademamix", true), digest_of_run("ademamix", false));
}

typedef struct {
    nd_stream *stream;
    nd_step_task task;
    void *workspace;
    atomic_bool stop;
    nd_status status;
} rival;

static void *keep_stepping(void *context)
{
    rival *r = context;
    while (!r->stop && !r->status.code) {
        r->status = nd_first_order_for(rig_device)->step(r->stream, &r->task, r->workspace);
        if (!r->status.code) r->status = nd_stream_wait(r->stream);
    }
    return NULL;
}

/* On the CPU the rival often holds the thread pool, so the chunks fall on other threads. */
static void a_rival_changes_nothing(void **state)
{
    (void)state;
    if (test_small()) skip();
    const uint64_t alone = digest_of_run("lamb", false);

    enum { COUNT = 1 << 21, BYTES = COUNT * sizeof(float) };
    void *memory;
    assert_ok(rig_device->alloc(rig_device, 3 * BYTES, &memory));
    char *arrays = memory;
    const nd_step_tensor t = {COUNT,
                              ND_F32,
                              arrays,
                              .grad_dtype = ND_F32,
                              .grad = arrays + BYTES,
                              .step = 1,
                              .hyper = &variant_named("sgd")->hyper};
    rival r = {.task = {ND_SGD, &t, 1, .grad_scale = 1}, .workspace = arrays + 2 * BYTES};
    assert_true(nd_first_order_for(rig_device)->workspace(rig_device, &r.task) <= BYTES);
    assert_ok(rig_device->open_stream(rig_device, &r.stream));
    assert_ok(nd_stream_fill(r.stream, arrays, 0x3c, 2 * BYTES));
    pthread_t thread;
    assert_true(!pthread_create(&thread, NULL, keep_stepping, &r));
    const uint64_t crowded = digest_of_run("lamb", false);
    r.stop = true;
    pthread_join(thread, NULL);
    rig_device->close_stream(r.stream);
    rig_device->free(rig_device, memory);

    assert_ok(r.status);
    assert_int_equal(crowded, alone);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paging_changes_nothing),
        cmocka_unit_test(a_rival_changes_nothing),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
