/* Buffer names, and the temporary buffers through which large tensors travel. */
#pragma once

#include "clients/c/client.h"

/* A temporary that is left unused this long expires, so a crash leaks nothing for good. */
#define ND_TEMPORARY_SECONDS 600

/* The daemon judges names. This refuses only what would make another request of it. */
static inline numd_status nd_buffer_check(const numd_client *client, const char *name)
{
    ND_REQUIRE(client);
    ND_REQUIRE(name);
    return *name ? NUMD_OK : nd_error_raise(NUMD_INVALID, "a buffer's name cannot be empty");
}

/* Start it at {0}: the name is empty while there is no such buffer. */
typedef struct {
    char name[48];
} nd_temporary;

/* Gives it a name that no other process has. */
numd_status nd_temporary_name(nd_temporary *temporary);
/* Deletes it if it has a name and the daemon can be reached. The thread's error record survives. */
void nd_temporary_discard(numd_client *client, nd_temporary *temporary);

/* Fills a new temporary over several connections. If the daemon has no room for that, it succeeds
 * and leaves the name empty: the tensor must then go in one request. */
numd_status nd_temporary_upload(numd_client *client, const numd_tensor *tensor,
                                nd_matrix_packing packing, nd_temporary *out);
/* Does what numd_get does, for a buffer that loses nothing by that packing. */
numd_status nd_download(numd_client *client, const char *name, nd_matrix_packing packing,
                        numd_tensor *out);
