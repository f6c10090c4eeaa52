/* Matrix Market files. */
#include "tests/clients/support.h"

#define BANNER(words) "%%MatrixMarket matrix " words "\n"
#define SYMMETRIC BANNER("coordinate real symmetric")
#define GENERAL BANNER("coordinate real general")

static const reading_case sound[] = {
    {SYMMETRIC "% notes\n\n2 2 3\n1 1 4\n2 1 2.5\n2 2 3\n", "4 2.5\n2.5 3\n"},
    {SYMMETRIC "2 2 2\n1 2 2.5\n2 2 3\n", "0 2.5\n2.5 3\n"},
    {SYMMETRIC "2 2 2\n1 2 2.5\n2 1 2.5\n", "0 2.5\n2.5 0\n"},
    {GENERAL "2 3 2\r\n 1\t3  0.15D+01\r\n2 1 -2d0 % last\r\n", "0 0 1.5\n-2 0 0\n"},
    {GENERAL "1 1 2\n1 1 4\n1 1 0.5\n", "4.5\n", NULL, {.sum_duplicates = true}},
    {GENERAL "1 1 1\n1 1 4,5\n", "4.5\n", NULL, {.decimal = ','}},
    {GENERAL "1 2 0\n", "0 0\n"},
    {BANNER("coordinate pattern symmetric") "2 2 2\n1 1\n2 1\n", "1 1\n1 0\n"},
    {BANNER("coordinate integer skew-symmetric") "2 2 1\n2 1 7\n", "0 -7\n7 0\n"},
    {BANNER("array real general") "2 3\n1\n2\n3\n4\n5\n6\n", "1 3 5\n2 4 6\n"},
    {BANNER("array real symmetric") "3 3\n1\n2\n3\n4\n5\n6\n", "1 2 3\n2 4 5\n3 5 6\n"},
    {BANNER("array real skew-symmetric") "3 3\n1\n2\n3\n", "0 -1 -2\n1 0 -3\n2 3 0\n"},
    {"\xef\xbb\xbf%%matrixmarket MATRIX Array Real General\n1 1\n7", "7\n"},
};

static const reading_case broken[] = {
    {"2 2 1\n1 1 4\n", NULL, "line 1: a Matrix Market file starts with"},
    {BANNER("coordinate complex hermitian") "1 1 1\n1 1 4 0\n", NULL, "the values are \"complex\""},
    {BANNER("array pattern general") "1 1\n", NULL, "the values are \"pattern\""},
    {BANNER("dense real general"), NULL, "neither coordinate nor array"},
    {BANNER("array real lower"), NULL, "\"lower\" is not general"},
    {GENERAL, NULL, "ends before the matrix's size"},
    {GENERAL "2 2\n", NULL, "line 2: \"2 2\" is not the size"},
    {GENERAL "4000000000 4000000000 1\n1 1 1\n", NULL, "is more than this host's"},
    {SYMMETRIC "2 3 0\n", NULL, "is square, not 2 by 3"},
    {GENERAL "2 2 2\n1 1 4\n", NULL, "ends after 1 of its 2 entries"},
    {GENERAL "2 2 1\n1 1 4\n2 2 3\n", NULL, "line 4: there is more than the 1 entries"},
    {GENERAL "2 2 1\n0 0 4\n", NULL, "line 3: (0, 0) is outside the matrix"},
    {GENERAL "2 2 1\n1 3 4\n", NULL, "line 3: (1, 3) is outside the matrix"},
    {GENERAL "2 2 1\n1 1\n", NULL, "line 3: \"1 1\" is not an entry"},
    {GENERAL "2 2 1\n1 1 1,234\n", NULL, "--decimal comma"},
    {GENERAL "2 2 1\n1 1 1e999\n", NULL, "\"1e999\" is not a number that f64 holds"},
    {GENERAL "2 2 2\n1 1 4\n1 1 4\n", NULL, "line 4: entry (1, 1) is listed twice"},
    {SYMMETRIC "2 2 2\n2 1 4\n1 2 5\n", NULL, "line 4: entry (1, 2) differs from its mirror"},
    {BANNER("coordinate real skew-symmetric") "2 2 1\n1 1 4\n", NULL, "zeros on its diagonal"},
    {BANNER("array real general") "2 2\n1 2\n3 4\n", NULL, "line 3: \"1 2\" is not an entry"},
};

static void reads_or_names_the_cause(void **state)
{
    (void)state;
    check_readings("m.mtx", sound, ND_COUNT(sound));
    check_readings("m.mtx", broken, ND_COUNT(broken));
}

static void the_banner_outranks_the_extension(void **state)
{
    (void)state;
    check_readings("m.txt", sound, ND_COUNT(sound));
}

static void survives_damage(void **state)
{
    (void)state;
    check_damaged_readings("m.mtx", sound, ND_COUNT(sound));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(reads_or_names_the_cause),
        scratch_test(the_banner_outranks_the_extension),
        scratch_test(survives_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
