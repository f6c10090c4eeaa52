/* The one way to fail. The code that finds a fault words it, with the numbers involved and the
 * remedy if there is one; callers pass it up, at most saying where it happened. */
#pragma once

#include "common/base.h"

ND_BEGIN_C

/* One for each error code of the HTTP API. */
typedef enum {
    ND_OK,
    ND_BAD_REQUEST,  /* cannot be parsed, or has an unknown key */
    ND_BAD_ARGUMENT, /* parses, but a value, dtype or shape is wrong */
    ND_UNAUTHORIZED,
    ND_FORBIDDEN,
    ND_QUOTA_EXCEEDED,
    ND_NOT_FOUND,
    ND_METHOD_NOT_ALLOWED,
    ND_NOT_ACCEPTABLE,
    ND_CONFLICT,
    ND_IN_USE,
    ND_STEP_MISMATCH,
    ND_WORKERS_MISSING,
    ND_RESTARTED,
    ND_EXISTS,
    ND_CHANGED,
    ND_TOO_LARGE, /* past a stated limit */
    ND_BAD_RANGE,
    ND_NOT_POSITIVE_DEFINITE,
    ND_SINGULAR,
    ND_NON_FINITE_GRADIENT,
    ND_BUSY,
    ND_UNAVAILABLE,
    ND_INTERNAL,
    ND_DEVICE_ERROR,
    ND_OUT_OF_MEMORY,
    ND_STORAGE_ERROR,
    ND_CODE_COUNT
} nd_code;

/* A number that a program can act on, sent beside the message. key is a string literal. */
typedef struct {
    const char *key;
    int64_t value;
} nd_detail;

/* Passed by value, so that failing needs no heap. */
typedef struct {
    nd_code code;
    nd_detail details[4]; /* the unused ones have no key */
    char message[456];    /* valid UTF-8, whatever was formatted into it */
} nd_status;

static inline nd_status nd_ok(void)
{
    nd_status st = {ND_OK};
    return st;
}

/* Fills in st's message; nd_fail is the usual way in. */
void nd_status_word(nd_status *st, const char *format, ...) ND_PRINTF(2);

/* nd_fail(code, format, ...) is a failed status. As a macro it keeps the code in plain sight of
 * static analysis, which otherwise follows paths on which a failure is a success. */
#define nd_fail(failure, ...)                                                                      \
    __extension__({                                                                                \
        nd_status failed_ = nd_ok();                                                               \
        nd_status_word(&failed_, __VA_ARGS__);                                                     \
        failed_.code = (failure);                                                                  \
        failed_;                                                                                   \
    })

#define nd_no_host_memory() nd_fail(ND_OUT_OF_MEMORY, "the host is out of memory")

/* Puts "<where>: " before a failure's message. Leaves a success alone. */
void nd_status_locate(nd_status *st, const char *format, ...) ND_PRINTF(2);
void nd_status_add_detail(nd_status *st, const char *key, int64_t value);

const char *nd_code_name(nd_code code);
unsigned nd_code_http_status(nd_code code);

/* Returns from the calling function if call fails. Only for callers that own nothing yet. */
#define ND_TRY(call)                                                                               \
    do {                                                                                           \
        const nd_status tried_ = (call);                                                           \
        if (tried_.code) return tried_;                                                            \
    } while (0)

ND_END_C
