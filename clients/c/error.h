/* Inside libnumd a function fails by returning a numd_status, having left the particulars in its
 * thread's record. nd_status would not do: a newer daemon has codes and details of its own. */
#pragma once

#include "clients/c/include/numd.h"
#include "common/status.h"

typedef struct {
    numd_status status;
    char code[48];
    char message[1024];
    struct {
        char key[32]; /* empty in the unused ones */
        int64_t value;
    } details[8];
} nd_error;

/* The calling thread's record. Copy it to carry a failure past a clean-up or between threads. */
nd_error *nd_last_error(void);
/* Makes error the calling thread's record again, and returns its status. */
numd_status nd_error_restore(const nd_error *error);

/* nd_error_raise(status, format, ...) is status. It is a macro for the reason that nd_fail is. */
void nd_error_word(numd_status status, const char *format, ...) ND_PRINTF(2);
#define nd_error_raise(status, ...) (nd_error_word(status, __VA_ARGS__), (status))
#define nd_error_no_memory() nd_error_raise(NUMD_NO_MEMORY, "this process is out of memory")

/* Records a failure of the shared layers as status, unless it is a lack of memory. */
static inline numd_status nd_error_adopt(nd_status st, numd_status status)
{
    if (!st.code) return NUMD_OK;
    if (st.code == ND_OUT_OF_MEMORY) return nd_error_no_memory();
    const char *where = status == NUMD_BAD_REPLY ? "cannot read the daemon's reply: " : "";
    return nd_error_raise(status, "%s%s", where, st.message);
}

/* Whether status is the daemon's refusal with that code. */
bool nd_error_is(numd_status status, nd_code code);
/* Whether the daemon lacked room for a request, whose tensors may yet fit if they go another way.
 */
bool nd_is_crowded(numd_status status);

/* As ND_TRY. */
#define ND_CLIENT_TRY(call)                                                                        \
    do {                                                                                           \
        const numd_status tried_ = (call);                                                         \
        if (tried_) return tried_;                                                                 \
    } while (0)

/* Returns NUMD_INVALID from the calling function if that argument is NULL. */
#define ND_REQUIRE(argument)                                                                       \
    do {                                                                                           \
        if (!(argument)) return nd_error_raise(NUMD_INVALID, "%s is NULL", #argument);             \
    } while (0)
