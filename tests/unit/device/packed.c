/* The daemon runs only the processor's best microkernels, so each that it can run is tried here.
 * Whole numbers make the products exact in every dtype. */
#include "kernels/common/cpu/packed.h"

#include "common/element.h"
#include "kernels/int8/int8.h"
#include "tests/support/check.h"
#include "tests/support/random.h"
#include "tests/unit/device/cpu_streams.h"

typedef struct {
    nd_dtype dtype;
    int64_t rows, lines, depth;
    int8_t *x, *weight;
    double *y;
} operands;

static void read_part(const operands *all, const int8_t *from, nd_rectangle part, nd_stretch *to)
{
    for (int i = 0; i < part.rows; i++) {
        const int8_t *row = from + (part.row + i) * all->depth + part.column;
        memset(&to[i], 0xff, sizeof to[i]); /* NaN, should the padding be forgotten */
        for (int k = 0; k < part.columns; k++)
            if (nd_dtype_is_float(all->dtype))
                nd_store_f32(all->dtype, to[i].bytes, k, row[k]);
            else
                nd_store_integer(all->dtype, to[i].bytes, k, row[k]);
    }
}

static void read_x(const void *job, nd_rectangle part, nd_stretch *to)
{
    read_part(job, ((const operands *)job)->x, part, to);
}

static void read_weight(const void *job, nd_rectangle part, nd_stretch *to)
{
    read_part(job, ((const operands *)job)->weight, part, to);
}

/* It adds, so that a part that comes twice shows. */
static void finish(const void *job, nd_rectangle part, void *sums)
{
    const operands *all = job;
    for (int m = 0; m < part.rows; m++)
        for (int n = 0; n < part.columns; n++)
            all->y[(part.row + m) * all->lines + part.column + n] += nd_load_real(
                nd_dtype_is_float(all->dtype) ? ND_F32 : ND_I32, sums, m * ND_PACKED_SIDE + n);
}

static void check(const nd_microkernel *kernel, operands all)
{
    void *workspace = aligned_alloc(64, nd_packed_workspace(kernel, all.rows, all.depth));
    all.dtype = kernel->dtype;
    all.y = calloc(all.rows * all.lines, sizeof *all.y);
    assert_true(workspace && all.y);
    const nd_packed_product product = {kernel, all.rows,    all.lines, all.depth,
                                       read_x, read_weight, finish,    &all};
    assert_ok(nd_packed_multiply(pooled, &product, workspace));
    for (int64_t i = 0; i < all.rows * all.lines; i++) {
        int64_t sum = 0;
        for (int64_t k = 0; k < all.depth; k++)
            sum += all.x[i / all.lines * all.depth + k] * all.weight[i % all.lines * all.depth + k];
        if (all.y[i] != (double)sum)
            fail_msg("%s in %s, %d by %d by %d: element %d is %g, not %g", kernel->name,
                     nd_dtype_name(all.dtype), (int)all.rows, (int)all.lines, (int)all.depth,
                     (int)i, all.y[i], (double)sum);
    }
    free(all.y);
    free(workspace);
}

static void test_sizes_around_every_edge(void **state)
{
    (void)state;
    enum { CASES = 30, LONGEST = 1100 };
    static int8_t codes[2][LONGEST * LONGEST];
    test_random random = {1};
    for (size_t i = 0; i < sizeof codes[0]; i++) {
        codes[0][i] = (int8_t)random_bits(&random);
        codes[1][i] = (int8_t)random_bits(&random);
    }
    for (const nd_microkernel *kernel = nd_microkernels; kernel->name; kernel++) {
        if (!kernel->is_supported()) continue;
        print_message("%s in %s\n", kernel->name, nd_dtype_name(kernel->dtype));
        for (int i = 0; i < CASES; i++) {
            int64_t sizes[3]; /* One is long, in turn. */
            for (int axis = 0; axis < 3; axis++)
                sizes[axis] = 1 + (int64_t)random_below(&random, axis == i % 3 ? LONGEST : 70);
            check(kernel, (operands){.rows = sizes[0], sizes[1], sizes[2], codes[0], codes[1]});
        }
        check(kernel, (operands){.rows = 290, LONGEST, 1030, codes[0], codes[1]});
    }
}

static void test_the_longest_extreme_sums(void **state)
{
    (void)state;
    static int8_t extremes[2 * ND_INT8_MAX_DEPTH];
    memset(extremes, INT8_MIN, ND_INT8_MAX_DEPTH);
    memset(extremes + ND_INT8_MAX_DEPTH, INT8_MAX, ND_INT8_MAX_DEPTH);
    for (const nd_microkernel *kernel = nd_microkernels; kernel->name; kernel++)
        if (!nd_dtype_is_float(kernel->dtype) && kernel->is_supported())
            check(kernel, (operands){.rows = 2, 2, ND_INT8_MAX_DEPTH, extremes, extremes});
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_sizes_around_every_edge),
                                       cmocka_unit_test(test_the_longest_extreme_sums)};
    return cmocka_run_group_tests(tests, open_streams, close_streams);
}
