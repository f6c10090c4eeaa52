/* cmocka, with the headers it needs first, and assertions of our own. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/status.h"

/* A failed assertion never returns, but cmocka's declarations do not tell the analyzer. */
#ifdef __clang_analyzer__
#undef assert_true
#undef assert_non_null
#undef fail
#define assert_true(condition) ((condition) ? (void)0 : abort())
#define assert_non_null(pointer) assert_true((pointer) != NULL)
#define fail() abort()
#endif

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        const nd_status outcome_ = (call);                                                         \
        if (outcome_.code) fail_msg("%s: %s", nd_code_name(outcome_.code), outcome_.message);      \
    } while (0)

/* The call fails with that code, and its message holds those words. */
#define assert_fails(call, wanted, words)                                                          \
    do {                                                                                           \
        const nd_status outcome_ = (call);                                                         \
        if (outcome_.code != (wanted) || !strstr(outcome_.message, words))                         \
            fail_msg("wanted %s with \"%s\", got %s: %s", nd_code_name(wanted), words,             \
                     nd_code_name(outcome_.code), outcome_.message);                               \
    } while (0)

/* Written so that NaN fails, which cmocka's own float assertions let through. */
#define assert_at_most(value, bound)                                                               \
    do {                                                                                           \
        const double value_ = (value), bound_ = (bound);                                           \
        if (!(value_ <= bound_)) fail_msg("%s is %.9g, not at most %.9g", #value, value_, bound_); \
    } while (0)

#define assert_near(value, wanted, tolerance)                                                      \
    assert_at_most(fabs((double)(value) - (double)(wanted)), tolerance)
