/* Groups past 2^31 elements, which live on the card alone. Every gradient element is the same. */
#include "tests/unit/mfac/rig.h"

enum { M = 2, GRADIENT_BYTE = 0x3f };

typedef struct {
    void *blocks[8];
    size_t count;
} holdings;

static void *filled(holdings *held, size_t bytes, uint8_t byte)
{
    return held->blocks[held->count++] = device_filled(bytes, byte);
}

/* The second step has two equal rows h, so its update is h / (damp + |h|^2). */
static void check(nd_window window)
{
    const int64_t count = window.pattern.count;
    const int64_t entries = window.sparse ? nd_pattern_entries(&window.pattern) : count;
    const double g = nd_bf16_to_f32(GRADIENT_BYTE * 0x101), squares = g * g * (double)entries;
    holdings held = {0};
    nd_mfac_hyper hyper = {.damp = squares};
    nd_step_tensor parameter = {.count = count,
                                .dtype = ND_BF16,
                                .param = filled(&held, 2 * (count + 1), 0),
                                .grad_dtype = ND_BF16,
                                .grad = filled(&held, 2 * count, GRADIENT_BYTE),
                                .hyper = &hyper};
    window.values = filled(&held, M * entries * nd_dtype_size(window.dtype), 0xff);
    if (window.sparse) window.indices = filled(&held, M * entries * sizeof *window.indices, 0xff);
    nd_mfac_group all = {&parameter, 1, .window = window};
    all.gram = filled(&held, sizeof(double[M][M]), 0xff);
    if (window.sparse) all.error = filled(&held, 2 * count, 0);
    nd_step_verdict verdict = {{1, 1}};
    const nd_mfac_task task = {&all, 1, filled(&held, sizeof verdict, 0)};
    copy_and_wait(task.verdict, &verdict, sizeof verdict);
    void *workspace = filled(&held, nd_mfac_workspace(rig_device, &task), 0xff);

    for (parameter.step = 1; parameter.step <= M; parameter.step++) {
        all.window.live = parameter.step;
        hyper.lr = parameter.step == M ? 2 * squares : 0;
        if (window.sparse) assert_ok(nd_stream_fill(rig_stream, all.error, 0, 2 * count));
        assert_ok(nd_mfac_step(rig_stream, &task, workspace));
        copy_and_wait(&verdict, task.verdict, sizeof verdict);
        assert_int_equal(verdict.minor, 0);
    }

    for (int i = 0; i < M * M; i++)
        assert_near(device_element(ND_F64, all.gram, i), squares, 1e-12 * squares);
    /* Of equal magnitudes, a block keeps its first. */
    const int64_t places[] = {0, count - 66, count - 65, count - 1};
    for (size_t i = 0; i < ND_COUNT(places); i++) {
        const bool kept = !window.sparse || i % 2 == 0;
        assert_true(device_element(ND_BF16, parameter.param, places[i]) == (kept ? -g : 0));
        if (window.sparse)
            assert_true(device_element(ND_BF16, all.error, places[i]) == (kept ? 0 : g));
    }
    assert_true(device_element(ND_BF16, parameter.param, count) == 0);
    while (held.count)
        device_free(held.blocks[--held.count]);
}

static void a_dense_group_steps_to_its_end(void **state)
{
    (void)state;
    check((nd_window){M, M, false, {huge_count_or_skip(20)}, ND_F32});
}

static void a_sparse_group_steps_to_its_end(void **state)
{
    (void)state;
    check((nd_window){M, M, true, nd_pattern_of_density(huge_count_or_skip(20), 16384, 0.5),
                      ND_BF16});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_dense_group_steps_to_its_end),
        cmocka_unit_test(a_sparse_group_steps_to_its_end),
    };
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
