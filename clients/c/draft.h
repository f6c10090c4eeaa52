/* A file that is written beside its place, and takes that place only once it is whole and on disk.
 * Messages do not name the file. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "common/status.h"

typedef struct {
    FILE *file;
    char target[PATH_MAX], path[PATH_MAX + 24];
} nd_draft;

/* After a success the caller ends *out with one of the other two. */
nd_status nd_draft_open(const char *path, nd_draft *out);
/* Reports an earlier failure to write as well. After a failure the draft is gone. */
nd_status nd_draft_commit(nd_draft *draft);
void nd_draft_discard(nd_draft *draft);
