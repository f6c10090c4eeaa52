/* A staging area as this process maps it: memory that it shares with a daemon on the same host. */
#pragma once

#include <sys/types.h>

#include "proto_json/json.h"

/* Start it at {0}. It exists while its data is not NULL. */
typedef struct {
    char *data;
    uint64_t bytes;
    uint64_t faulted; /* so many bytes from its start have their pages */
    uint64_t widened; /* huge pages have been tried for so many */
    int lease;        /* a connection to the map socket; either side ends the area by closing it */
    pid_t process;    /* that mapped it; a forked child inherits only the lease */
    char header[96];  /* the line that names it in a request */
} nd_area;

/* Maps the area that a reply of /v1/staging offers. That fails unless the daemon is near. */
bool nd_area_open(const cJSON *offer, nd_area *out);
/* Leaves it at {0}. In a forked child, this leaves the parent's area alone. */
void nd_area_close(nd_area *area);
/* Closes it if the daemon has taken it back, or if it is the area of this process's parent. */
void nd_area_close_if_gone(nd_area *area);

/* Gives huge pages to so many bytes from its start, if the kernel can. Small ones take several
 * times as long to make, to map and to free, which is more than staging saves on a client's first
 * call. */
void nd_area_widen(nd_area *area, uint64_t bytes);

/* Returns NULL unless the range lies within the area. */
char *nd_area_range(nd_area *area, uint64_t offset, uint64_t length);
