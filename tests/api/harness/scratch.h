/* What lasts until the end of a case (memory, text, chores), and how a case waits and fails. */
#pragma once

#include "common/base.h"
#include "common/clock.h"

/* A list of strings that ends with NULL. */
#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Zeroed, and followed by a NUL. */
void *scratch(size_t size);
void *scratch_copy(const void *bytes, size_t size);
char *text(const char *format, ...) ND_PRINTF(1);
char *repeated(const char *piece, size_t times);

/* Chores run when the case ends, the latest first, whether it passed or not. */
void at_case_end(void (*chore)(void *), void *argument);
void run_chores(void);

/* Fails the case, and shows the context that was set last. */
_Noreturn void give_up(const char *format, ...) ND_PRINTF(1);
void set_context(const char *description);

/* Seconds after which something that should happen at once is taken never to happen. */
int patience(void);
void pause_until(double deadline, const char *awaited);

/* Polls until condition holds. */
#define eventually(condition)                                                                      \
    for (const double deadline_ = nd_now() + patience(); !(condition);)                            \
    pause_until(deadline_, #condition)
