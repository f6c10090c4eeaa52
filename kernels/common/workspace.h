/* Cuts a workspace into arrays. One function lays a task's arrays out twice: without memory to
 * learn how much is needed, and then in it. */
#pragma once

#include "common/base.h"

typedef struct {
    char *memory; /* may be NULL */
    size_t bytes; /* taken so far */
} nd_workspace;

/* Aligned to 256 bytes, and not cleared. NULL without memory. */
static inline void *nd_workspace_take(nd_workspace *workspace, int64_t count, size_t size)
{
    const size_t start = workspace->bytes;
    workspace->bytes += nd_round_up(count * (int64_t)size, 256);
    return workspace->memory ? workspace->memory + start : NULL;
}

#define ND_TAKE(workspace, type, count) ((type *)nd_workspace_take(workspace, count, sizeof(type)))
