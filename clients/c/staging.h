/* Moves the tensors of a request and of its reply through a staging area, where the daemon is near:
 * on this host, and able to share memory with this process. Each connection has an area of its own.
 * Results are copied out of it, so the caller's memory is never shared. */
#pragma once

#include "clients/c/request.h"

/* A socket carries less in about the time that an area's upkeep takes. */
#define ND_STAGED_BYTES (256 * ND_KIB)

/* More goes in stripes, whose copies overlap and whose areas stay small. */
#define ND_WHOLE_BYTES (64 * ND_MIB)

/* Every transfer starts with this, on the caller's thread. It unmaps the areas that the daemon has
 * freed, and finds out whether the daemon is near if so many bytes make that worth knowing. It
 * fails only if the daemon cannot be reached. */
numd_status nd_prepare_staging(numd_client *client, uint64_t bytes);

static inline bool nd_is_near(const numd_client *client)
{
    return client->largest_area > 0;
}

/* Whether so many bytes are best moved in one request, through an area. */
static inline bool nd_stages_whole(const numd_client *client, uint64_t bytes)
{
    return bytes >= ND_STAGED_BYTES && bytes <= ND_WHOLE_BYTES && bytes <= client->largest_area;
}

/* Returns room for a reply that has one tensor of so many bytes, and a few small ones. */
static inline uint64_t nd_room_beside(uint64_t bytes)
{
    return bytes + bytes / 16;
}

/* Does what nd_request_send does, through an area if the request has enough raw bytes or unpacked
 * tensors from memory, or if its reply_bytes are enough. Without an area, it sends. */
numd_status nd_request_stage(numd_client *client, nd_request *request);
