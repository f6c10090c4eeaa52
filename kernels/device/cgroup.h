/* The limits that control groups put on this process, as a container or a systemd unit has. */
#pragma once

#include "common/base.h"

/* Each is UINT64_MAX where nothing limits it. */
typedef struct {
    uint64_t memory; /* in bytes */
    uint64_t cores;  /* the quota of processor time, rounded up to whole cores */
} nd_cgroup_limits;

/* Gives the tightest limits of the process's own groups and of every ancestor that it can see, in
 * both versions of cgroups. A file that cannot be read sets no limit. root is put before every
 * path, so it is "" for the real /proc and /sys. */
nd_cgroup_limits nd_cgroup_read(const char *root);
