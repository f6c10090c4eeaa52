/* The elementwise kernels whose chunks begin and end within rows. */
#include "kernels/elementwise/elementwise.h"
#include "tests/support/array.h"

static array counting(int64_t count)
{
    array made = array_open(ND_I32, count);
    for (int32_t i = 0; i < count; i++)
        ((int32_t *)made.host)[i] = i;
    array_send(&made);
    return made;
}

static void rows_of_any_length_are_moved(void **state)
{
    (void)state;
    static const int64_t order[] = {2, 0, 3, 1}, widths[] = {1, 100003, 300007};
    array rows = array_open(ND_I64, ND_COUNT(order));
    memcpy(rows.host, order, sizeof order);
    for (size_t k = 0; k < 2 * ND_COUNT(widths); k++) {
        const int64_t width = widths[k / 2];
        array src = counting(rows.count * width), dst = array_open(ND_I32, src.count);
        const nd_rows_task task = {k % 2,      rows.count, 4 * width, array_send(&rows),
                                   dst.device, src.device};
        assert_ok(nd_elementwise_for(rig_device)->move_rows(rig_stream, &task));
        array_fetch(&dst);
        for (int64_t i = 0; i < dst.count; i++) {
            const int64_t chosen = order[i / width] * width + i % width;
            assert_int_equal(((int32_t *)dst.host)[task.scatter ? chosen : i],
                             task.scatter ? i : chosen);
        }
        array_close(&src);
        array_close(&dst);
    }
    array_close(&rows);
}

static void rows_of_any_length_are_reordered(void **state)
{
    (void)state;
    static const int64_t shapes[][3] = {{2, 3, 10007}, {50, 70, 3}, {3001, 2, 1}, {1, 2, 4096}};
    for (size_t k = 0; k < ND_COUNT(shapes); k++) {
        const int64_t a = shapes[k][0], b = shapes[k][1], c = shapes[k][2];
        const nd_spec spec = {ND_I32, {3, {a, b, c}}};
        array src = counting(a * b * c), dst = array_open(ND_I32, src.count);
        assert_ok(nd_elementwise_for(rig_device)
                      ->to_row_major(rig_stream, &spec, dst.device, src.device));
        array_fetch(&dst);
        for (int64_t i = 0; i < dst.count; i++)
            assert_int_equal(((int32_t *)dst.host)[i], i / c / b + a * (i / c % b + b * (i % c)));
        array_close(&src);
        array_close(&dst);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(rows_of_any_length_are_moved),
                                       cmocka_unit_test(rows_of_any_length_are_reordered)};
    return cmocka_run_group_tests(tests, rig_start, rig_stop);
}
