/* The CPU cuts long sweeps and deep products into several calls of OpenBLAS. Here the cuts are
 * small, and so are the whole numbers in the matrices, which makes every result exact. */
#include "kernels/cholesky/cpu/variants.h"
#include "tests/support/random.h"
#include "tests/support/rig.h"

enum { N = 23, WIDTH = 5, CELLS = N * N };

static const int cuts[] = {1, 7, 11, N};
static test_random draws;

static double element(nd_view matrix, int row, int column)
{
    return nd_load_real(matrix.dtype, nd_view_at(matrix, row, column).data, 0);
}

static void set(nd_view matrix, int row, int column, double value)
{
    nd_store_real(matrix.dtype, nd_view_at(matrix, row, column).data, 0, value);
}

static nd_view random_matrix(nd_dtype dtype, bool by_columns, double room[CELLS])
{
    for (int i = 0; i < CELLS; i++)
        nd_store_real(dtype, room, i, (double)random_below(&draws, 9) - 4);
    return (nd_view){dtype, by_columns, N, room};
}

/* Element (row, column) of a b, in f64. */
static double product_at(nd_view a, nd_view b, int row, int column)
{
    double sum = 0;
    for (int k = 0; k < N; k++)
        sum += element(a, row, k) * element(b, k, column);
    return sum;
}

static void check_sweep(int block, int variant)
{
    const nd_dtype dtype = variant & 1 ? ND_F64 : ND_F32;
    const bool transposed = variant & 2;
    const int columns = variant & 4 ? WIDTH : 1;
    double rooms[3][CELLS];
    const nd_view l = random_matrix(dtype, variant & 8, rooms[0]);
    const nd_view x = random_matrix(dtype, variant & 16, rooms[1]);
    const nd_view solution = random_matrix(dtype, false, rooms[2]);
    for (int row = 0; row < N; row++)
        for (int column = row; column < N; column++)
            set(l, row, column, row == column ? 2 : 0);
    const nd_view triangle = transposed ? nd_view_transposed(l) : l;
    for (int row = 0; row < N; row++)
        for (int column = 0; column < N; column++)
            set(x, row, column,
                column < columns ? product_at(triangle, solution, row, column)
                                 : element(solution, row, column));
    for (int row = 0; row < N; row++) /* The other triangle must not be read. */
        for (int column = row + 1; column < N; column++)
            set(l, row, column, NAN);

    nd_cpu_sweep(rig_stream, block, N, columns, l, transposed, x);
    for (int row = 0; row < N; row++)
        for (int column = 0; column < N; column++)
            assert_near(element(x, row, column), element(solution, row, column), 0);
}

static void a_sweep_in_blocks_solves_its_system(void **state)
{
    (void)state;
    if (test_on_cuda()) skip();
    for (size_t i = 0; i < ND_COUNT(cuts); i++)
        for (int variant = 0; variant < 32; variant++)
            check_sweep(cuts[i], variant);
}

static void check_product(int step, int variant)
{
    const nd_dtype dtype = variant & 1 ? ND_F64 : ND_F32;
    const bool lower = variant & 2;
    double rooms[4][CELLS];
    const nd_view a = random_matrix(dtype, variant & 4, rooms[0]);
    const nd_view b = lower ? nd_view_transposed(a) : random_matrix(dtype, variant & 8, rooms[1]);
    const nd_view c = random_matrix(dtype, false, rooms[2]), before = {dtype, false, N, rooms[3]};
    memcpy(before.data, c.data, CELLS * nd_dtype_size(dtype));
    const nd_gemm_task task = {ND_GEMM_SUBTRACT, c, a, b, 1, WIDTH, WIDTH, N, lower};

    assert_ok(nd_gemm_in_steps(rig_stream, &task, step));
    for (int row = 0; row < WIDTH; row++)
        for (int column = 0; column < WIDTH; column++)
            assert_near(element(before, row, column) - element(c, row, column),
                        lower && column > row ? 0 : product_at(a, b, row, column), 0);
}

static void a_product_in_steps_takes_its_whole_depth(void **state)
{
    (void)state;
    if (test_on_cuda()) skip();
    for (size_t i = 0; i < ND_COUNT(cuts); i++)
        for (int variant = 0; variant < 16; variant++)
            check_product(cuts[i], variant);
}

/* The flag is an element of the result, so the first call that writes it cancels the stream. */
static void no_call_starts_after_the_flag_is_set(void **state)
{
    (void)state;
    if (test_on_cuda()) skip();
    float ones[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1};
    union {
        float values[3];
        int flags[3];
    } x = {{1, 0, 0}}, c = {{0}};
    const nd_view all = nd_view_packed(ND_F32, ones, 3, 3);
    nd_stream stream = {rig_device, .cancelled = &x.flags[1]};
    nd_cpu_sweep(&stream, 1, 3, 1, all, false, nd_view_packed(ND_F32, x.values, 3, 1));
    assert_near(x.values[1], -1, 0);
    assert_near(x.values[2], 0, 0);

    stream.cancelled = &c.flags[0];
    const nd_view result = nd_view_packed(ND_F32, c.values, 1, 1);
    const nd_gemm_task task = {ND_GEMM_SUBTRACT, result, all, all, 1, 1, 1, 3};
    assert_int_equal(nd_gemm_in_steps(&stream, &task, 1).code, ND_CONFLICT);
    assert_near(c.values[0], -1, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sweep_in_blocks_solves_its_system),
        cmocka_unit_test(a_product_in_steps_takes_its_whole_depth),
        cmocka_unit_test(no_call_starts_after_the_flag_is_set),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
