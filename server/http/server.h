/* The HTTP server: libmicrohttpd with a thread for each connection. */
#pragma once

#include "server/snapshots/snapshots.h"

typedef struct nd_server nd_server;

/* Borrows its arguments until nd_server_stop. */
nd_status nd_server_start(nd_registry *registry, nd_snapshots *snapshots, int socket,
                          const char *map_socket, nd_server **out);
/* Refuses new work, lets the requests that have been received whole finish, gives their replies a
 * while to leave, and hangs up on the rest. Accepts NULL. */
void nd_server_stop(nd_server *server);
