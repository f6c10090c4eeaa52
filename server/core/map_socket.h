/* The map socket: takes a ticket and hands over a slab's descriptor.
 *
 * A process connects and sends its ticket and a newline. The answer is "ok\n" with the descriptor
 * as SCM_RIGHTS, or "error: <cause>\n"; then the connection is closed. With "lease " before the
 * ticket the answer may be "leased\n" instead. Then the connection stays open, takes further such
 * lines without answering, and ends the lease when the process closes it. The daemon closes it
 * when the slab goes. */
#pragma once

#include "server/core/memory.h"

typedef struct nd_map_socket nd_map_socket;

/* Borrows memory and the listening socket, which must not block, until nd_map_socket_stop. It keeps
 * at most so many connections open, which must be two or more. */
nd_status nd_map_socket_start(nd_memory *memory, int socket, size_t connections,
                              nd_map_socket **out);
/* Accepts NULL. */
void nd_map_socket_stop(nd_map_socket *server);
