/* The CPU's linear layers and int8 products, on the route of each lesser processor in turn, down to
 * the portable one. Each runs with the thread pool and without, and must give the same bits. */
#include "kernels/common/cpu/microkernel.h"
#include "kernels/int8/int8.h"
#include "kernels/matmul/matmul.h"
#include "tests/support/check.h"
#include "tests/support/random.h"
#include "tests/unit/device/cpu_streams.h"

static test_random generator = {1};

typedef struct {
    int64_t rows, columns, depth;
} sizes;

static const sizes cases[] = {{3, 40, 50},  {16, 33, 513},   {33, 129, 257},
                              {97, 32, 16}, {112, 47, 1025}, {257, 530, 35}};

/* Its bytes make NaN in every float dtype, so that memory which nobody wrote shows. */
static void *poisoned(size_t bytes)
{
    void *memory = NULL;
    assert_int_equal(posix_memalign(&memory, 256, ND_MAX(bytes, 1)), 0);
    return memset(memory, 0xff, bytes);
}

static void *random_array(nd_dtype dtype, int64_t count)
{
    void *array = poisoned(count * nd_dtype_size(dtype));
    for (int64_t i = 0; i < count; i++)
        if (dtype == ND_I8)
            ((int8_t *)array)[i] = (int8_t)random_bits(&generator);
        else
            nd_store_real(dtype, array, i, random_normal(&generator));
    return array;
}

/* Calls run on every route, and check once for each route's result. */
static void try_routes(const void *task, size_t bytes,
                       void (*run)(nd_stream *stream, const void *task, void *y),
                       void (*check)(const void *task, const void *y))
{
    for (const nd_microkernel *first = nd_microkernels; first->name; first++) {
        if (!first->is_supported()) continue;
        nd_allow_microkernels_from(first);
        void *y = poisoned(bytes), *again = poisoned(bytes);
        run(pooled, task, y);
        run(serial, task, again);
        assert_memory_equal(y, again, bytes);
        check(task, y);
        free(again);
        free(y);
    }
}

/* ---- Linear layers ---- */

static void run_linear(nd_stream *stream, const void *given, void *y)
{
    nd_linear_task task = *(const nd_linear_task *)given;
    task.y = y;
    void *workspace = poisoned(nd_matmul_cpu.linear_workspace(stream->device, &task));
    assert_ok(nd_matmul_cpu.linear(stream, &task, workspace));
    free(workspace);
}

/* An element is allowed its own rounding, and f32's in the sum. */
static void check_linear(const void *given, const void *y)
{
    const nd_linear_task *task = given;
    const nd_dtype dtype = task->dtype;
    const double half_unit = dtype == ND_BF16 ? 0x1p-8 : dtype == ND_F16 ? 0x1p-11 : 0x1p-24;
    for (int64_t m = 0; m < task->rows; m++) {
        for (int64_t n = 0; n < task->outputs; n++) {
            double sum = nd_load_real(dtype, task->bias, n), size = fabs(sum);
            for (int64_t k = 0; k < task->depth; k++) {
                const double term = nd_load_real(dtype, task->x, m * task->depth + k) *
                                    nd_load_real(dtype, task->dense, n * task->depth + k);
                sum += term;
                size += fabs(term);
            }
            const double error = fabs(nd_load_real(dtype, y, m * task->outputs + n) - sum);
            assert_true(error <= half_unit * fabs(sum) + 1e-6 * size);
        }
    }
}

static void test_linear_layers(void **state)
{
    (void)state;
    static const nd_dtype dtypes[] = {ND_F32, ND_F16, ND_BF16};
    for (size_t i = 0; i < ND_COUNT(cases) * ND_COUNT(dtypes); i++) {
        const sizes size = cases[i / ND_COUNT(dtypes)];
        const nd_dtype dtype = dtypes[i % ND_COUNT(dtypes)];
        void *x = random_array(dtype, size.rows * size.depth);
        void *weight = random_array(dtype, size.columns * size.depth);
        void *bias = random_array(dtype, size.columns);
        const nd_linear_task task = {size.rows, size.columns, size.depth,  dtype,
                                     x,         weight,       .bias = bias};
        try_routes(&task, size.rows * size.columns * nd_dtype_size(dtype), run_linear,
                   check_linear);
        free(bias);
        free(weight);
        free(x);
    }
}

/* The operands' scales make a subnormal x, a subnormal weight, and subnormal products. */
static void test_tiny_bf16_values_count(void **state)
{
    (void)state;
    enum { ROWS = 33, OUTPUTS = 40, DEPTH = 512 };
    static const double scales[][2] = {
        {0x1p-130, 0x1p100}, {0x1p100, 0x1p-130}, {0x1p-65, 0x1p-65}};
    static uint16_t x[ROWS * DEPTH], weight[OUTPUTS * DEPTH], bias[OUTPUTS];
    for (size_t i = 0; i < ND_COUNT(scales); i++) {
        for (size_t k = 0; k < ND_COUNT(x); k++)
            nd_store_real(ND_BF16, x, k, scales[i][0]);
        for (size_t k = 0; k < ND_COUNT(weight); k++)
            nd_store_real(ND_BF16, weight, k, -scales[i][1]);
        const nd_linear_task task = {ROWS, OUTPUTS, DEPTH, ND_BF16, x, weight, .bias = bias};
        try_routes(&task, sizeof(uint16_t[ROWS][OUTPUTS]), run_linear, check_linear);
    }
}

/* ---- Int8 products ---- */

static void run_int8(nd_stream *stream, const void *given, void *y)
{
    nd_int8_product task = *(const nd_int8_product *)given;
    task.result.data = y;
    void *workspace = poisoned(nd_int8_cpu.product_workspace(&task));
    assert_ok(nd_int8_cpu.multiply(stream, &task, workspace));
    free(workspace);
}

static int code_at(const nd_int8_operand *operand, int64_t lines, int64_t depth, int64_t batch,
                   int64_t line, int64_t k)
{
    const int64_t place = operand->layout == ND_ROW ? line * depth + k : k * lines + line;
    return operand->data[(operand->shared ? 0 : batch * lines * depth) + place];
}

static void check_int8(const void *given, const void *y)
{
    const nd_int8_product *task = given;
    const nd_int8_extent extent = task->result.extent;
    for (int64_t i = 0; i < nd_int8_elements(extent); i++) {
        const int64_t row = i / extent.columns, batch = row / extent.rows;
        int32_t sum = 0;
        for (int64_t k = 0; k < task->depth; k++)
            sum += code_at(&task->a, extent.rows, task->depth, batch, row % extent.rows, k) *
                   code_at(&task->b, extent.columns, task->depth, batch, i % extent.columns, k);
        assert_int_equal(((const int32_t *)y)[i], sum);
    }
}

static void try_int8(int64_t batches, sizes size, nd_int8_layout layout, bool shared)
{
    int8_t *a = random_array(ND_I8, batches * size.rows * size.depth);
    int8_t *b = random_array(ND_I8, (shared ? 1 : batches) * size.columns * size.depth);
    const nd_int8_product task = {
        {{batches, size.rows, size.columns}, ND_I32}, size.depth, {a, layout}, {b, layout, shared}};
    try_routes(&task, nd_int8_elements(task.result.extent) * sizeof(int32_t), run_int8, check_int8);
    free(b);
    free(a);
}

static void test_int8_products(void **state)
{
    (void)state;
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        try_int8(1, cases[i], ND_ROW, false);
        try_int8(1, cases[i], ND_COL, false);
    }
    /* Only a batch of matrices this large is packed. */
    try_int8(2, (sizes){513, 515, 17}, ND_ROW, true);
    try_int8(2, (sizes){513, 515, 17}, ND_COL, false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_linear_layers),
                                       cmocka_unit_test(test_tiny_bf16_values_count),
                                       cmocka_unit_test(test_int8_products)};
    return cmocka_run_group_tests(tests, open_streams, close_streams);
}
