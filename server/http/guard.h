/* Keeps web pages away from a daemon that has no tokens. A browser on the daemon's machine reaches
 * loopback for any site that it shows, but says so in headers that no page can set. */
#pragma once

#include "common/status.h"

/* A request's headers, each NULL if it was not sent. */
typedef struct {
    const char *host, *origin, *fetch_site;
} nd_provenance;

/* Fails with forbidden if a page of another origin made the request. */
nd_status nd_guard_origin(const nd_provenance *from);

/* A site that points its own name at loopback shares the daemon's origin, and only Host tells.
 * Fails with forbidden unless that is an IP address, localhost, or the host in listen, which is
 * HOST:PORT. */
nd_status nd_guard_host(const nd_provenance *from, const char *listen);
