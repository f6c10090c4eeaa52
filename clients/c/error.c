#include "clients/c/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local nd_error last;

nd_error *nd_last_error(void)
{
    return &last;
}

numd_status nd_error_restore(const nd_error *error)
{
    last = *error;
    return last.status;
}

void nd_error_word(numd_status status, const char *format, ...)
{
    nd_error error = {.status = status};
    va_list values;
    va_start(values, format);
    vsnprintf(error.message, sizeof error.message, format, values);
    va_end(values);
    last = error;
}

bool nd_error_is(numd_status status, nd_code code)
{
    return status == NUMD_REFUSED && !strcmp(last.code, nd_code_name(code));
}

bool nd_is_crowded(numd_status status)
{
    return nd_error_is(status, ND_QUOTA_EXCEEDED) || nd_error_is(status, ND_OUT_OF_MEMORY) ||
           nd_error_is(status, ND_BUSY) || nd_error_is(status, ND_TOO_LARGE);
}

const char *numd_error_code(void)
{
    return last.code;
}

const char *numd_error_message(void)
{
    return last.message;
}

int64_t numd_error_detail(const char *key, int64_t fallback)
{
    for (size_t i = 0; key && i < ND_COUNT(last.details) && last.details[i].key[0]; i++)
        if (!strcmp(last.details[i].key, key)) return last.details[i].value;
    return fallback;
}
