/* What numctl does while a tensor travels: it draws a bar if stderr is a terminal, and it turns
 * the first SIGINT or SIGTERM into a cancel, so that the library deletes its temporaries. */
#pragma once

#include "clients/c/include/numd.h"

void nd_progress_watch(numd_client *client);
/* The transfer is over. If a signal came during it, that signal now takes its course. */
void nd_progress_end(void);
