/* The daemon runs only the processor's best dot products, so each version is tried here. */
#include "kernels/int8/cpu/stages.h"

#include "tests/support/check.h"
#include "tests/support/random.h"

static nd_int8_lines random_lines(test_random *random, int count, int depth)
{
    const int pitch = depth + 3, size = (count - 1) * pitch + depth;
    int8_t *data = malloc(size);
    assert_non_null(data);
    for (int i = 0; i < size; i++)
        data[i] = (int8_t)random_bits(random);
    return (nd_int8_lines){data, count, pitch};
}

static void check(nd_int8_lines a, nd_int8_lines b, int depth)
{
    nd_int8_sums portable = {0}, best = {0};
    nd_int8_portable_dots(a, b, depth, &portable);
    nd_int8_best_dots()(a, b, depth, &best);
    for (int r = 0; r < a.count; r++) {
        for (int c = 0; c < b.count; c++) {
            int64_t sum = 0;
            for (int k = 0; k < depth; k++)
                sum += a.data[r * a.pitch + k] * b.data[c * b.pitch + k];
            assert_int_equal(portable.at[r][c], sum);
            assert_int_equal(best.at[r][c], sum);
        }
    }
}

static void test_every_edge(void **state)
{
    (void)state;
    static const int counts[] = {1, 4, 7, ND_INT8_SIDE}, depths[] = {1, 63, 64, 97, 1030};
    test_random random = {1};
    for (size_t i = 0; i < ND_COUNT(counts); i++) {
        for (size_t j = 0; j < ND_COUNT(counts); j++) {
            for (size_t k = 0; k < ND_COUNT(depths); k++) {
                const nd_int8_lines a = random_lines(&random, counts[i], depths[k]);
                const nd_int8_lines b = random_lines(&random, counts[j], depths[k]);
                check(a, b, depths[k]);
                free((void *)a.data);
                free((void *)b.data);
            }
        }
    }
}

static void test_the_longest_extreme_sums(void **state)
{
    (void)state;
    static int8_t extremes[2][ND_INT8_MAX_DEPTH];
    memset(extremes[0], INT8_MIN, sizeof extremes[0]);
    memset(extremes[1], INT8_MAX, sizeof extremes[1]);
    const nd_int8_lines lines = {extremes[0], 2, ND_INT8_MAX_DEPTH};
    check(lines, lines, ND_INT8_MAX_DEPTH);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_every_edge),
                                       cmocka_unit_test(test_the_longest_extreme_sums)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
