/* The HTTP server: libmicrohttpd with a thread for each connection. */
#pragma once

#include "server/access/files.h"
#include "server/http/service.h"

typedef struct nd_server nd_server;

/* Holds each resource's rows, and ends with NULL. */
extern const nd_route *const nd_routes[];

/* Copies the part of service that its caller fills in. Borrows what that points to, the listening
 * socket and tls until nd_server_stop. */
nd_status nd_server_start(const nd_service *service, int socket, const nd_tls *tls,
                          nd_server **out);
/* Refuses new work for good, and lets the requests that have been received whole finish. From then
 * on no request changes a client. False if *give_up was raised first. */
bool nd_server_drain(nd_server *server, const atomic_bool *give_up);
/* After a completed drain, sets whether clients may still read what they hold. */
void nd_server_allow_reads(nd_server *server, bool allowed);
/* Call it after a completed drain. It gives replies a while to leave, and hangs up on the rest. */
void nd_server_stop(nd_server *server, const atomic_bool *give_up);
