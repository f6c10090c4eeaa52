/* A status must be safe to print and to put in JSON, whatever a user sent. */
#include "tests/support/check.h"

static void every_code_has_its_own_name_and_an_http_status(void **state)
{
    (void)state;
    for (nd_code code = ND_OK + 1; code < ND_CODE_COUNT; code++) {
        assert_non_null(nd_code_name(code));
        assert_in_range(nd_code_http_status(code), 400, 599);
        for (nd_code earlier = ND_OK; earlier < code; earlier++)
            assert_string_not_equal(nd_code_name(code), nd_code_name(earlier));
    }
    assert_string_equal(nd_code_name(ND_NOT_POSITIVE_DEFINITE), "not_positive_definite");
    assert_int_equal(nd_code_http_status(ND_NOT_POSITIVE_DEFINITE), 422);
}

static void controls_and_broken_utf8_are_masked(void **state)
{
    (void)state;
    const nd_status st = nd_fail(ND_NOT_FOUND, "no %s", "é\n\x1b[1m\xff\xc2\x9b€");
    assert_int_equal(st.code, ND_NOT_FOUND);
    assert_string_equal(st.message, "no é??[1m???€");
}

static void a_long_message_is_not_cut_within_a_character(void **state)
{
    (void)state;
    nd_status st;
    const int room = sizeof st.message - 1;
    st = nd_fail(ND_BAD_REQUEST, "%*s€", room - 2, "x");
    assert_string_equal(st.message + room - 3, "x??");
    st = nd_fail(ND_BAD_REQUEST, "%*s€ and more", room - 3, "x");
    assert_string_equal(st.message + room - 4, "x€");
}

static void places_go_before_the_cause(void **state)
{
    (void)state;
    nd_status st = nd_ok();
    nd_status_locate(&st, "nowhere");
    assert_string_equal(st.message, "");

    st = nd_fail(ND_BAD_ARGUMENT, "100%% wrong");
    nd_status_locate(&st, "row %d", 3);
    nd_status_locate(&st, "a");
    assert_string_equal(st.message, "a: row 3: 100% wrong");
    nd_status_locate(&st, "%1000s", "a long place");
    assert_fails(st, ND_BAD_ARGUMENT, "100% wrong");
}

static void details_fill_up_and_survive_a_place(void **state)
{
    (void)state;
    static const char *const keys[] = {"index", "minor", "failed", "one too many"};
    nd_status st = nd_fail(ND_NOT_POSITIVE_DEFINITE, "no");
    for (size_t i = 0; i < ND_COUNT(keys); i++)
        nd_status_add_detail(&st, keys[i], (int64_t)i + 10);
    nd_status_locate(&st, "a");
    for (size_t i = 0; i < ND_COUNT(st.details); i++) {
        assert_string_equal(st.details[i].key, keys[i]);
        assert_int_equal(st.details[i].value, i + 10);
    }
    assert_string_equal(st.message, "a: no");
}

static nd_status first_failure(nd_status first, nd_status second)
{
    ND_TRY(first);
    ND_TRY(second);
    return nd_ok();
}

static void the_first_failure_is_passed_up(void **state)
{
    (void)state;
    const nd_status busy = nd_fail(ND_BUSY, "later");
    assert_ok(first_failure(nd_ok(), nd_ok()));
    assert_fails(first_failure(nd_ok(), busy), ND_BUSY, "later");
    assert_fails(first_failure(nd_no_host_memory(), busy), ND_OUT_OF_MEMORY, "out of memory");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_has_its_own_name_and_an_http_status),
        cmocka_unit_test(controls_and_broken_utf8_are_masked),
        cmocka_unit_test(a_long_message_is_not_cut_within_a_character),
        cmocka_unit_test(places_go_before_the_cause),
        cmocka_unit_test(details_fill_up_and_survive_a_place),
        cmocka_unit_test(the_first_failure_is_passed_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
