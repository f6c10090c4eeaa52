#include "common/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/utf8.h"

static const struct {
    const char *name;
    unsigned http_status;
} codes[ND_CODE_COUNT] = {
    [ND_OK] = {"ok", 200},
    [ND_BAD_REQUEST] = {"bad_request", 400},
    [ND_BAD_ARGUMENT] = {"bad_argument", 400},
    [ND_UNAUTHORIZED] = {"unauthorized", 401},
    [ND_FORBIDDEN] = {"forbidden", 403},
    [ND_QUOTA_EXCEEDED] = {"quota_exceeded", 403},
    [ND_NOT_FOUND] = {"not_found", 404},
    [ND_METHOD_NOT_ALLOWED] = {"method_not_allowed", 405},
    [ND_NOT_ACCEPTABLE] = {"not_acceptable", 406},
    [ND_CONFLICT] = {"conflict", 409},
    [ND_IN_USE] = {"in_use", 409},
    [ND_STEP_MISMATCH] = {"step_mismatch", 409},
    [ND_WORKERS_MISSING] = {"workers_missing", 409},
    [ND_RESTARTED] = {"restarted", 409},
    [ND_EXISTS] = {"exists", 412},
    [ND_CHANGED] = {"changed", 412},
    [ND_TOO_LARGE] = {"too_large", 413},
    [ND_BAD_RANGE] = {"bad_range", 416},
    [ND_NOT_POSITIVE_DEFINITE] = {"not_positive_definite", 422},
    [ND_SINGULAR] = {"singular", 422},
    [ND_NON_FINITE_GRADIENT] = {"non_finite_gradient", 422},
    [ND_BUSY] = {"busy", 429},
    [ND_UNAVAILABLE] = {"unavailable", 503},
    [ND_INTERNAL] = {"internal", 500},
    [ND_DEVICE_ERROR] = {"device_error", 500},
    [ND_OUT_OF_MEMORY] = {"out_of_memory", 507},
    [ND_STORAGE_ERROR] = {"storage_error", 507},
};

const char *nd_code_name(nd_code code)
{
    return codes[code].name;
}

unsigned nd_code_http_status(nd_code code)
{
    return codes[code].http_status;
}

/* Messages quote what users sent and may be cut mid-character, yet end up in JSON and terminals. */
static void make_printable(char *text)
{
    for (size_t left = strlen(text); left > 0;) {
        uint32_t point = 0;
        size_t length = nd_utf8_next(text, left, &point);
        if (length == 0 || nd_is_control(point)) {
            length = ND_MAX(length, 1);
            memset(text, '?', length);
        }
        text += length;
        left -= length;
    }
}

void nd_status_word(nd_status *st, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(st->message, sizeof st->message, format, values);
    va_end(values);
    make_printable(st->message);
}

void nd_status_locate(nd_status *st, const char *format, ...)
{
    if (!st->code) return;
    char where[sizeof st->message / 2], what[sizeof st->message];
    va_list values;
    va_start(values, format);
    vsnprintf(where, sizeof where, format, values);
    va_end(values);
    memcpy(what, st->message, sizeof what);
    nd_status_word(st, "%s: %s", where, what);
}

void nd_status_add_detail(nd_status *st, const char *key, int64_t value)
{
    for (size_t i = 0; i < ND_COUNT(st->details); i++) {
        if (st->details[i].key) continue;
        st->details[i] = (nd_detail){key, value};
        return;
    }
}
