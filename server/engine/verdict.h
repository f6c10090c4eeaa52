/* A verdict is what kernels found out about the data on their way. All of it reaches the host
 * together, so that looking at it takes no wait of its own.
 *
 * A check is a word that kernels lower to the index of the first element at fault. Alarms are a few
 * bytes whose meaning an op decides. Until a verdict is read, later kernels may be running on what
 * it will refuse, and an input may be a mapped buffer that another process is writing. So whatever
 * a kernel has to trust, such as an index, is also clamped on its way into a copy. */
#pragma once

#include "server/engine/scratch.h"

enum { ND_ALARM_BYTES = 16 };

typedef struct nd_check {
    /* The refusal is "<name>: element 3 is NaN, <why>". name may be NULL. */
    const char *name;
    nd_tensor tensor;
    char why[80];
    /* Optional: words the refusal instead. It may wait. */
    nd_status (*refuse)(nd_scratch *scratch, const struct nd_check *check, int64_t at);
    const void *context; /* for refuse; it must last until the check is judged */

    uint64_t *first_bad; /* for the kernels */
    nd_block *word;      /* that holds it, unless the verdict does */
} nd_check;

/* The kernels are queued between these two. The second leaves the check to the scratch's verdict.
 * Without a verdict it waits, and refuses at once. */
nd_status nd_check_begin(nd_scratch *scratch, nd_check *check);
nd_status nd_check_end(nd_scratch *scratch, const nd_check *check);
/* The same two for a caller that wants the index itself. It waits, and gets -1 if there is none. */
nd_status nd_check_begin_now(nd_scratch *scratch, nd_check *check);
nd_status nd_check_read(nd_scratch *scratch, const nd_check *check, int64_t *at);

/* Room for one element of any dtype. */
typedef union {
    double f64;
    float f32;
    int64_t i64;
    int32_t i32;
    uint16_t u16;
} nd_any_element;

/* Both wait for the stream, and read element i. */
nd_status nd_fetch_element(nd_scratch *scratch, const nd_tensor *tensor, int64_t i,
                           nd_any_element *out);
nd_status nd_fetch_real(nd_scratch *scratch, const nd_tensor *tensor, int64_t i, double *out);

/* ---- For the executor ---- */

/* Start it with only the two capacities set. */
typedef struct nd_verdict {
    size_t most_checks, calls;
    size_t count; /* of checks begun */
    nd_check *checks;
    nd_block *words, *pinned_words, *alarms;
    int64_t *found; /* what nd_verdict_read read: for each check an index, or -1 */
    char *raised;   /* and each call's alarms */
} nd_verdict;

nd_status nd_verdict_alarms(nd_verdict *verdict, nd_scratch *scratch, size_t call, void **out);
/* Before the wait: queues the copy of the checks' words to the host. */
nd_status nd_verdict_send(nd_verdict *verdict, nd_scratch *scratch);
/* After the wait. It waits again only if the daemon had no pinned cell to spare. */
nd_status nd_verdict_read(nd_verdict *verdict, nd_scratch *scratch);
/* Words the refusal of a check that found something. */
nd_status nd_verdict_refuse(const nd_verdict *verdict, nd_scratch *scratch, size_t check);
/* The stream must be idle. Leaves it as it started. */
void nd_verdict_close(nd_verdict *verdict);
