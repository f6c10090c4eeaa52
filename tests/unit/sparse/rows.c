/* Sparse rows, against sorting and plain loops. */
#include "kernels/sparse/sparse.h"
#include "tests/unit/sparse/rig.h"

static const nd_dtype dtypes[] = {ND_F32, ND_BF16, ND_F16};

typedef struct {
    nd_sparse_task task;
    int64_t entries; /* in a row */
    array dense, indices, values;
} rows;

static rows rows_open(nd_pattern pattern, int64_t count, nd_dtype dense, nd_dtype value)
{
    const int64_t entries = nd_pattern_entries(&pattern);
    return (rows){{pattern, count, dense, value},
                  entries,
                  array_open(dense, count * pattern.count),
                  array_open(ND_I16, count * entries),
                  array_open(value, count * entries)};
}

static void rows_close(rows *r)
{
    array_close(&r->dense);
    array_close(&r->indices);
    array_close(&r->values);
}

static const nd_sparse_task *sent(rows *r)
{
    r->task.dense = array_send(&r->dense);
    r->task.indices = array_send(&r->indices);
    r->task.values = array_send(&r->values);
    return &r->task;
}

/* Of the block that an entry belongs to. */
static int64_t block_start(const rows *r, int64_t entry, int *length)
{
    const nd_pattern *p = &r->task.pattern;
    const int64_t start = entry % r->entries / p->kept * p->block;
    *length = (int)ND_MIN(p->count - start, p->block);
    return entry / r->entries * p->count + start;
}

/* In the dense rows; negative for an index outside its block. */
static int64_t position(const rows *r, int64_t entry)
{
    int length;
    const int64_t start = block_start(r, entry, &length);
    const int index = ((const uint16_t *)r->indices.host)[entry];
    return index < length ? start + index : -1;
}

static void select_and_compare(rows *r)
{
    static float block[ND_MAX_TOPK_BLOCK];
    static uint16_t wanted[ND_MAX_TOPK_BLOCK];
    assert_ok(nd_sparse_for(rig_device)->select(rig_stream, sent(r)));
    assert_untouched(&r->dense);
    array_fetch(&r->indices);
    array_fetch(&r->values);
    for (int64_t entry = 0; entry < r->indices.count;) {
        int length;
        const int64_t start = block_start(r, entry, &length);
        const int kept = (int)ND_MIN(r->task.pattern.kept, r->entries - entry % r->entries);
        for (int i = 0; i < length; i++)
            block[i] = get(&r->dense, start + i);
        sort_out_largest(block, length, kept, wanted);
        for (int k = 0; k < kept; k++, entry++) {
            assert_int_equal(position(r, entry), start + wanted[k]);
            assert_same("values", entry, get(&r->values, entry),
                        nd_round_to(r->values.dtype, block[wanted[k]]));
        }
    }
}

static void selects_what_sorting_does(void **state)
{
    (void)state;
    static const struct {
        int count, block;
        double density;
    } cases[] = {{0, 8, 0.5},          {1, 65536, 0.01},     {19, 1, 0.3},
                 {41, 4, 0.5},         {389, 128, 0.1},      {384, 128, 1},
                 {1001, 257, 0.01},    {2051, 1024, 0.06},   {2311, 1025, 0.5},
                 {4301, 2049, 1e-9},   {9001, 4096, 0.0625}, {27001, 25344, 0.01},
                 {65539, 65536, 0.02}, {32771, 32769, 0.9},  {49999, 65536, 0.062}};
    test_random random = {1};
    for (size_t i = 0; i < ND_COUNT(cases); i++) {
        const nd_pattern pattern =
            nd_pattern_of_density(cases[i].count, cases[i].block, cases[i].density);
        for (filling kind = 0; kind < FILLINGS; kind++) {
            rows r = rows_open(pattern, pattern.count < 5000 ? 3 : 1, dtypes[(i + kind) % 3],
                               dtypes[random_below(&random, 3)]);
            array_draw(&r.dense, kind, &random);
            select_and_compare(&r);
            rows_close(&r);
        }
    }
}

static void ranks_every_nan_alike_and_above_infinity(void **state)
{
    (void)state;
    static const uint32_t specials[] = {0x7f800000, 0xff800000, 0x7f800001,
                                        0x7fc00000, 0xffffffff, 1};
    test_random random = {2};
    for (int kept = 1; kept < 400; kept *= 3) {
        rows r = rows_open(nd_pattern_of_count(5003, 4500, kept), 2, ND_F32, ND_F32);
        array_draw(&r.dense, NORMAL, &random);
        for (int i = 0; i < 200; i++)
            ((uint32_t *)r.dense.host)[random_below(&random, r.dense.count)] =
                specials[i % ND_COUNT(specials)];
        select_and_compare(&r);
        rows_close(&r);
    }
}

/* Rows whose indices are distinct, and a fifth of them outside their blocks. */
static rows rows_to_move(nd_dtype dense, nd_dtype value, test_random *random)
{
    rows r = rows_open(nd_pattern_of_density(1003, 300, 0.1), 3, dense, value);
    array_draw(&r.dense, NORMAL, random);
    select_and_compare(&r);
    array_draw(&r.values, NORMAL, random);
    for (int64_t entry = 0; entry < r.indices.count; entry += 5) {
        int length;
        block_start(&r, entry, &length);
        ((uint16_t *)r.indices.host)[entry] = entry % 2 ? UINT16_MAX : length;
    }
    return r;
}

static void gathers_zero_from_outside_a_block(void **state)
{
    (void)state;
    test_random random = {3};
    for (int i = 0; i < 9; i++) {
        rows r = rows_to_move(dtypes[i / 3], dtypes[i % 3], &random);
        assert_ok(nd_sparse_for(rig_device)->gather(rig_stream, sent(&r)));
        assert_untouched(&r.dense);
        assert_untouched(&r.indices);
        array_fetch(&r.values);
        for (int64_t entry = 0; entry < r.indices.count; entry++) {
            const float value = position(&r, entry) < 0 ? 0 : get(&r.dense, position(&r, entry));
            assert_same("values", entry, get(&r.values, entry), nd_round_to(r.values.dtype, value));
        }
        rows_close(&r);
    }
}

static void scatters_and_zeroes_nothing_else(void **state)
{
    (void)state;
    const nd_sparse_kernels *kernels = nd_sparse_for(rig_device);
    test_random random = {4};
    for (int i = 0; i < 18; i++) {
        const bool zeroes = i >= 9;
        rows r = rows_to_move(dtypes[i / 3 % 3], dtypes[i % 3], &random);
        nd_sparse_task task = *sent(&r);
        if (zeroes) task.values = NULL;
        assert_ok((zeroes ? kernels->zero : kernels->scatter)(rig_stream, &task));
        for (int64_t entry = 0; entry < r.indices.count; entry++)
            if (position(&r, entry) >= 0)
                set(&r.dense, position(&r, entry), zeroes ? 0 : get(&r.values, entry));
        assert_untouched(&r.dense);
        assert_untouched(&r.values);
        rows_close(&r);
    }
}

static uint64_t first_bad(rows *r, bool ascending, uint64_t before)
{
    array found = array_open(ND_I64, 1);
    const nd_sparse_task task = {r->task.pattern, r->task.rows, .indices = array_send(&r->indices)};
    memcpy(found.host, &before, sizeof before);
    assert_ok(nd_sparse_for(rig_device)->check(rig_stream, &task, ascending, array_send(&found)));
    array_fetch(&found);
    const uint64_t after = *(const uint64_t *)found.host;
    array_close(&found);
    return after;
}

/* Each fault is put before the last, and so takes its place. */
static void check_finds_the_first_bad_entry(void **state)
{
    (void)state;
    enum { KEPT = 100, ROW = 2 * KEPT + 70 };
    rows r = rows_open(nd_pattern_of_count(2 * 65536 + 70, 65536, KEPT), 2, ND_BF16, ND_BF16);
    uint16_t *indices = r.indices.host;
    for (int entry = 0; entry < 2 * ROW; entry++)
        indices[entry] = entry % ROW < 2 * KEPT ? 65535 - 600 * (KEPT - 1 - entry % ROW % KEPT)
                                                : entry % ROW % KEPT;
    assert_int_equal(first_bad(&r, true, UINT64_MAX), UINT64_MAX);
    assert_int_equal(first_bad(&r, false, UINT64_MAX), UINT64_MAX);

    const int faults[][2] = {{2 * ROW - 1, 70},
                             {ROW + 90, indices[ROW + 3]},
                             {KEPT + 32, indices[KEPT + 31]},
                             {9, indices[8]}};
    for (size_t i = 0; i < ND_COUNT(faults); i++) {
        indices[faults[i][0]] = faults[i][1];
        assert_int_equal(first_bad(&r, true, UINT64_MAX), faults[i][0]);
        assert_int_equal(first_bad(&r, false, UINT64_MAX), faults[i][0]);
    }
    indices[4] = 0;
    assert_int_equal(first_bad(&r, true, UINT64_MAX), 4);
    assert_int_equal(first_bad(&r, false, UINT64_MAX), 9);
    assert_int_equal(first_bad(&r, false, 2), 2);
    rows_close(&r);
}

static void no_rows_are_no_work(void **state)
{
    (void)state;
    const nd_sparse_kernels *kernels = nd_sparse_for(rig_device);
    for (int count = 0; count < 2; count++) {
        const nd_sparse_task task = {nd_pattern_of_count(count, 4, 2), !count, ND_F32, ND_F32};
        assert_ok(kernels->select(rig_stream, &task));
        assert_ok(kernels->gather(rig_stream, &task));
        assert_ok(kernels->scatter(rig_stream, &task));
        assert_ok(kernels->zero(rig_stream, &task));
        assert_ok(kernels->check(rig_stream, &task, false, NULL));
        assert_ok(nd_stream_wait(rig_stream));
    }
}

static void reaches_past_two_billion_elements(void **state)
{
    (void)state;
    const int64_t count = huge_count_or_skip(3);
    const nd_pattern pattern = nd_pattern_of_count(count, 65536, 1);
    array indices = array_open(ND_I16, nd_pattern_entries(&pattern));
    array values = array_open(ND_F32, indices.count);
    uint16_t *dense = device_filled(2 * count, 0), last = nd_bf16_from_f32(-3);
    copy_and_wait(dense + count - 1, &last, sizeof last);
    const nd_sparse_task task = {pattern, 1, ND_BF16, ND_F32, dense, indices.device, values.device};
    assert_ok(nd_sparse_for(rig_device)->select(rig_stream, &task));
    assert_ok(nd_sparse_for(rig_device)->zero(rig_stream, &task));
    array_fetch(&indices);
    array_fetch(&values);
    for (int64_t entry = 0; entry < indices.count; entry++) {
        const bool is_last = entry == indices.count - 1;
        assert_int_equal(((const uint16_t *)indices.host)[entry], is_last ? 64 : 0);
        assert_same("values", entry, get(&values, entry), is_last ? -3 : 0);
    }
    copy_and_wait(&last, dense + count - 1, sizeof last);
    assert_int_equal(last, 0);
    device_free(dense);
    array_close(&indices);
    array_close(&values);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(selects_what_sorting_does),
        cmocka_unit_test(ranks_every_nan_alike_and_above_infinity),
        cmocka_unit_test(gathers_zero_from_outside_a_block),
        cmocka_unit_test(scatters_and_zeroes_nothing_else),
        cmocka_unit_test(check_finds_the_first_bad_entry),
        cmocka_unit_test(no_rows_are_no_work),
        cmocka_unit_test(reaches_past_two_billion_elements),
    };
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
