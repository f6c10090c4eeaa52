/* The dynamic code books, both ways to the nearest code, and dithered rounding. */
#include <float.h>

#include "kernels/optim/first_order/algorithm.h"
#include "kernels/quant/book.h"
#include "tests/support/check.h"

static void books_have_their_known_values(void **state)
{
    (void)state;
    const float *with_sign = nd_dynamic_books()[0].values, *without = nd_dynamic_books()[1].values;
    assert_true(with_sign[0] == -0.99296875f && with_sign[ND_SIGNED_CODE_OF_ZERO] == 0);
    assert_true(with_sign[128] == 5.5e-7f && with_sign[ND_CODE_OF_ONE] == 1);
    assert_true(without[ND_UNSIGNED_CODE_OF_ZERO] == 0 && without[1] == 3.25e-7f);
    assert_true(without[254] == 0.996484375f && without[ND_CODE_OF_ONE] == 1);
    for (int i = 1; i < ND_BOOK_SIZE; i++)
        assert_true(with_sign[i - 1] < with_sign[i] && without[i - 1] < without[i]);
}

static int nearest_by_walking(const float *values, float z)
{
    for (int i = 0; i < ND_BOOK_SIZE - 1; i++) {
        const float border = (values[i] + values[i + 1]) * 0.5f;
        if (z < border) return i;
        if (z == border) return i + i % 2;
    }
    return ND_BOOK_SIZE - 1;
}

/* z, its neighbours, and their negatives. */
static void check_around(const nd_dynamic_book *book, float z)
{
    const float near[] = {nextafterf(z, -INFINITY), z, nextafterf(z, INFINITY)};
    for (size_t i = 0; i < 2 * ND_COUNT(near); i++) {
        const float x = i % 2 ? -near[i / 2] : near[i / 2];
        const int wanted = nearest_by_walking(book->values, x);
        assert_int_equal(nd_nearest_code(book->values, x), wanted);
        assert_int_equal(nd_nearest_dynamic(book, x), wanted);
    }
}

/* The code changes only at borders and at the edges of buckets, so these points cover every f32. */
static void nearest_is_right_at_every_border(void **state)
{
    (void)state;
    static const float extremes[] = {0, FLT_MIN, 1e-20f, 1, 2, FLT_MAX, INFINITY};
    for (const nd_dynamic_book *book = nd_dynamic_books(); book < nd_dynamic_books() + 2; book++) {
        for (int i = 1; i < ND_BOOK_SIZE; i++) {
            check_around(book, book->values[i]);
            check_around(book, (book->values[i - 1] + book->values[i]) * 0.5f);
        }
        for (uint32_t bucket = ND_FIRST_BUCKET; bucket <= ND_LAST_BUCKET; bucket++)
            check_around(book, nd_f32_from_bits(bucket << ND_BUCKET_SHIFT));
        for (size_t i = 0; i < ND_COUNT(extremes); i++)
            check_around(book, extremes[i]);
        assert_true(book->values[nd_nearest_dynamic(book, NAN)] == 0);
    }
}

/* Over evenly spread dithers, at each entry of a book and all through each gap. */
static void dithered_rounding_is_right_on_average(void **state)
{
    (void)state;
    enum { DITHERS = 1024, PARTS = 50 };
    for (const nd_dynamic_book *book = nd_dynamic_books(); book < nd_dynamic_books() + 2; book++) {
        for (int k = 0; k <= (ND_BOOK_SIZE - 1) * PARTS; k++) {
            const int low = ND_MIN(k / PARTS, ND_BOOK_SIZE - 2);
            const double gap = (double)book->values[low + 1] - book->values[low];
            const float z = (float)(book->values[low] + gap * (k - low * PARTS) / PARTS);
            double sum = 0;
            for (uint32_t i = 0; i < DITHERS; i++) {
                const int code = nd_dithered_dynamic(book, z, i * (UINT32_MAX / (DITHERS - 1)));
                if (code != low && code != low + 1) fail_msg("%g got the code %d", z, code);
                sum += book->values[code];
            }
            assert_near(sum / DITHERS, z, 2 * gap / DITHERS);
        }
        assert_true(book->values[nd_dithered_dynamic(book, NAN, UINT32_MAX)] == 0);
        assert_true(book->values[nd_dithered_dynamic(book, 0, UINT32_MAX)] == 0);
        assert_int_equal(nd_dithered_dynamic(book, INFINITY, 0), ND_CODE_OF_ONE);
        assert_int_equal(nd_dithered_dynamic(book, -INFINITY, 0), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(books_have_their_known_values),
        cmocka_unit_test(nearest_is_right_at_every_border),
        cmocka_unit_test(dithered_rounding_is_right_on_average),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
