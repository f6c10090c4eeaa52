/* A cancelled stream stops parallel loops and the kernels of either back end, and works again once
 * the flag is gone. */
#include <stdatomic.h>

#include "kernels/cholesky/cholesky.h"
#include "kernels/common/gemm.h"
#include "kernels/device/thread_pool.h"
#include "kernels/elementwise/elementwise.h"
#include "kernels/stats/stats.h"
#include "tests/support/array.h"

static int flag;
static _Atomic int64_t pieces_run;

static int watch_flag(void **state)
{
    (void)state;
    flag = 0;
    pieces_run = 0;
    rig_stream->cancelled = &flag;
    return 0;
}

static int forget_flag(void **state)
{
    (void)state;
    rig_stream->cancelled = NULL;
    return 0;
}

enum { PIECES = 100000, CANCELLING_PIECE = 10 };

/* Every piece from the tenth on sets the flag, so no thread can start a second after that. */
static void cancelling_piece(const void *job, int64_t index)
{
    (void)job, (void)index;
    if (++pieces_run >= CANCELLING_PIECE) __atomic_store_n(&flag, 1, __ATOMIC_RELAXED);
}

/* The loop around this one reports the failure of the inner one. */
static void nesting_piece(const void *job, int64_t index)
{
    (void)job, (void)index;
    if (nd_parallel_for(rig_stream, PIECES, 1e3, cancelling_piece, NULL).code) return;
    pieces_run = INT32_MAX;
}

static void no_piece_starts_after_the_flag_is_set(void **state)
{
    if (test_on_cuda()) skip();
    /* These costs keep a loop on one thread, give threads many pieces at a time, and give them one.
     */
    static const double costs[] = {0, 100, 1e6};
    for (size_t i = 0; i < 2 * ND_COUNT(costs); i++) {
        watch_flag(state);
        nd_piece *piece = i % 2 ? nesting_piece : cancelling_piece;
        assert_int_equal(nd_parallel_for(rig_stream, PIECES, costs[i / 2], piece, NULL).code,
                         ND_CONFLICT);
        assert_in_range(pieces_run, CANCELLING_PIECE,
                        CANCELLING_PIECE + rig_device->processors - 1);
    }
}

static void assert_cancelled(nd_status st)
{
    assert_int_equal(st.code, ND_CONFLICT);
    assert_ok(nd_stream_wait(rig_stream));
}

static void cancelled_kernels_write_nothing(void **state)
{
    (void)state;
    enum { N = 200 };
    const nd_cholesky_kernels *cholesky = nd_cholesky_for(rig_device);
    const nd_elementwise_kernels *elementwise = nd_elementwise_for(rig_device);
    array output = array_open(ND_F32, (int64_t)N * N);
    void *in = device_filled(array_bytes(&output), 0), *out = output.device;
    void *workspace = device_filled(nd_cublas_workspace(ND_GEMM_SUBTRACT), 0);
    flag = 1;

    for (int64_t n = 8; n <= N; n *= 5) {
        const nd_matrices matrices = {ND_F32, 1, n};
        const nd_solve_task solve = {matrices, ND_SOLVE_CHOLESKY, n, false, in, in, out};
        assert_cancelled(cholesky->factor(
            rig_stream, &(nd_factor_task){matrices, false, in, out, out}, workspace));
        assert_cancelled(cholesky->solve(rig_stream, &solve, workspace));
        assert_cancelled(cholesky->invert(rig_stream, &matrices, in, out, workspace));
        assert_cancelled(cholesky->shift_diagonal(rig_stream, &matrices, out, 0, 1));
    }
    const nd_view a = nd_view_packed(ND_F32, in, N, N), c = nd_view_packed(ND_F32, out, N, N);
    assert_cancelled(
        nd_gemm(rig_stream, &(nd_gemm_task){ND_GEMM_SUBTRACT, c, a, a, 1, N, N, N}, workspace));
    assert_cancelled(elementwise->cast(rig_stream, &(nd_cast_task){ND_F16, ND_F32, N, out, in}));
    assert_cancelled(elementwise->move_rows(rig_stream, &(nd_rows_task){false, 1, 4, in, out, in}));
    const nd_axis axis = {ND_I32, in, 1, out};
    const nd_histogram_task histogram = {N,  nd_fixed_bits(N), axis, axis, ND_F32, in, out, out,
                                         out};
    assert_cancelled(nd_stats_for(rig_device)->histogram(rig_stream, &histogram));

    assert_untouched(&output);
    device_free(workspace);
    device_free(in);
    array_close(&output);
}

/* Far more launches than may be queued at once, so on a card this also goes through the pacing. */
static void work_that_is_not_cancelled_finishes(void **state)
{
    (void)state;
    enum { CALLS = 100, LENGTH = 4 };
    array values = array_open(ND_F32, (int64_t)CALLS * LENGTH);
    for (int64_t i = 0; i < CALLS; i++)
        assert_ok(nd_elementwise_for(rig_device)
                      ->fill(rig_stream, (float *)values.device + i * LENGTH,
                             nd_f32_fill_word((float)i), LENGTH * sizeof(float)));
    array_fetch(&values);
    for (int64_t i = 0; i < values.count; i++)
        assert_near(nd_load_real(ND_F32, values.host, i), floor((double)i / LENGTH), 0);
    array_close(&values);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(no_piece_starts_after_the_flag_is_set, watch_flag,
                                        forget_flag),
        cmocka_unit_test_setup_teardown(cancelled_kernels_write_nothing, watch_flag, forget_flag),
        cmocka_unit_test_setup_teardown(work_that_is_not_cancelled_finishes, watch_flag,
                                        forget_flag),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
