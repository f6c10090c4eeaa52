/* Warns of what the daemon accepts in a factorization, but the user may not have meant. */
#pragma once

#include <pthread.h>

#include "clients/cli/batch.h"

/* The caller sets the first two. */
typedef struct {
    const char *name; /* for the warning, or NULL */
    nd_batch matrices;
    bool found; /* an element below a diagonal differs from its mirror image, and this is the first:
                 */
    int64_t matrix, row, column;
} nd_asymmetry;

/* Start it with its items, which it borrows. */
typedef struct {
    nd_asymmetry *items;
    size_t count;
    bool has_thread;
    pthread_t thread;
} nd_asymmetry_search;

/* A search takes about as long as a call and its output, so it runs on a thread beside them. */
void nd_begin_asymmetry_search(nd_asymmetry_search *search);
/* Warns of what it found if the call has succeeded. The remedy says how to name the lower triangle.
 */
void nd_end_asymmetry_search(nd_asymmetry_search *search, bool succeeded, const char *remedy);

/* Warns of the matrices that got jitter or gave NaN, by those outputs. Any argument may be NULL. */
void nd_warn_of_rescues(const char *name, const numd_tensor *jitter, const numd_tensor *info);
