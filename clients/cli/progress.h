/* What numctl does while a tensor travels: it draws a bar if stderr is a terminal, and it turns
 * the first SIGINT, SIGTERM or SIGHUP into a cancel, so that the library deletes its temporaries.
 */
#pragma once

#include "clients/c/include/numd.h"
#include "common/status.h"

void nd_progress_watch(numd_client *client);
/* Until nd_progress_end, a signal removes this unfinished file and takes its course at once. */
void nd_progress_guard(const char *path);
/* The transfer is over. If a signal came during it, that signal now takes its course. */
void nd_progress_end(void);
/* The outcome of the libnumd function that has just returned. It also clears the progress bar. */
nd_status nd_outcome(numd_status status);

/* A task is many transfers under one bar. A signal makes it fail, and takes its course only at the
 * task's end, once the command has cleaned up. total is in bytes, as is advance. */
void nd_progress_begin_task(uint64_t total);
nd_status nd_progress_advance(uint64_t bytes);
/* Before printing. */
void nd_progress_erase(void);
/* Harmless if none has begun. */
void nd_progress_end_task(void);
