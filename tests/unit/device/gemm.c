/* nd_gemm's subtraction, in every orientation. Small whole numbers make it exact in either dtype.
 */
#include "kernels/common/gemm.h"
#include "tests/support/array.h"
#include "tests/support/random.h"

/* A product of packed matrices. a is rows by depth and b is depth by columns, once transposed. */
typedef struct {
    nd_dtype dtype;
    int64_t batch, rows, columns, depth;
    bool transpose_a, transpose_b, lower;
} product;

static nd_view view_of(const array *x, int64_t rows, int64_t columns, bool transposed)
{
    if (!transposed) return nd_view_packed(x->dtype, x->device, rows, columns);
    return nd_view_transposed(nd_view_packed(x->dtype, x->device, columns, rows));
}

static array random_operand(nd_dtype dtype, int64_t count)
{
    static test_random random;
    array made = array_open(dtype, count);
    for (int64_t i = 0; i < count; i++)
        nd_store_real(dtype, made.host, i, (double)random_below(&random, 9) - 4);
    array_send(&made);
    return made;
}

/* Element (i, j) of one matrix of the product. */
static double expected(const product *t, const void *a, const void *b, int64_t matrix, int64_t i,
                       int64_t j)
{
    double sum = 0;
    for (int64_t k = 0; k < t->depth; k++) {
        const int64_t in_a = t->transpose_a ? k * t->rows + i : i * t->depth + k;
        const int64_t in_b = t->transpose_b ? j * t->depth + k : k * t->columns + j;
        sum += nd_load_real(t->dtype, a, matrix * t->rows * t->depth + in_a) *
               nd_load_real(t->dtype, b, matrix * t->depth * t->columns + in_b);
    }
    return sum;
}

static void check_product(product t)
{
    array a = random_operand(t.dtype, t.batch * t.rows * t.depth);
    array b = random_operand(t.dtype, t.batch * t.depth * t.columns);
    array c = random_operand(t.dtype, t.batch * t.rows * t.columns);
    const array *right = t.lower ? &a : &b;
    void *workspace = device_filled(nd_gemm_workspace(rig_device, ND_GEMM_SUBTRACT), NAN_BYTE);
    void *after = zeroed(c.count, nd_dtype_size(c.dtype));
    const nd_gemm_task task = {ND_GEMM_SUBTRACT,
                               view_of(&c, t.rows, t.columns, false),
                               view_of(&a, t.rows, t.depth, t.transpose_a),
                               view_of(right, t.depth, t.columns, t.transpose_b),
                               t.batch,
                               t.rows,
                               t.columns,
                               t.depth,
                               t.lower};
    assert_ok(nd_gemm(rig_stream, &task, workspace));
    copy_and_wait(after, c.device, array_bytes(&c));
    assert_ok(array_check_guard(rig_stream, &c));

    for (int64_t at = 0; at < t.batch * t.rows * t.columns; at++) {
        const int64_t matrix = at / t.columns / t.rows, i = at / t.columns % t.rows;
        const int64_t j = at % t.columns;
        if (t.lower && j > i) continue;
        assert_near(nd_load_real(t.dtype, c.host, at) - nd_load_real(t.dtype, after, at),
                    expected(&t, a.host, right->host, matrix, i, j), 0);
    }
    free(after);
    device_free(workspace);
    array_close(&a);
    array_close(&b);
    array_close(&c);
}

static void test_every_orientation(void **state)
{
    (void)state;
    /* batch, rows, columns and depth */
    static const int64_t sizes[][4] = {
        {3, 5, 7, 4}, {3, 1, 7, 4}, {3, 5, 1, 4},     {3, 5, 7, 1},    {3, 1, 1, 4},
        {3, 1, 7, 1}, {3, 5, 1, 1}, {2, 260, 260, 2}, {2, 3, 3, 4100}, {33000, 1, 1, 1},
    };
    for (size_t i = 0; i < ND_COUNT(sizes); i++) {
        for (int variant = 0; variant < 8; variant++) {
            const int64_t *size = sizes[i];
            product task = {variant & 4 ? ND_F64 : ND_F32,
                            size[0],
                            size[1],
                            size[2],
                            size[3],
                            variant & 1,
                            variant & 2};
            check_product(task);
            if (task.rows != task.columns || task.transpose_a == task.transpose_b) continue;
            task.lower = true;
            check_product(task);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_every_orientation)};
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
