/* The daemon's log on stderr. A thread of its own does the writing, so a reader that has stalled
 * holds up nobody: lines that find no room are dropped, and counted. Thread-safe. */
#pragma once

#include "common/status.h"

/* Until this has succeeded, each line is written by the thread that logs it. */
nd_status nd_log_start(void);
/* Writes "numd: ", the text and a newline. */
void nd_log(const char *format, ...) ND_PRINTF(1);
/* Logs the message of a failure. Returns st. */
nd_status nd_logged(nd_status st);
/* Waits until all is written, but no longer than a reader that keeps up would need. */
void nd_log_flush(void);
uint64_t nd_log_dropped(void);
