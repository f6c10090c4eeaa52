/* Who a request is from, and whether it may go on. */
#pragma once

#include "server/http/request.h"

/* Refuses what a web page sends to a daemon without tokens. A browser on the daemon's machine
 * reaches loopback for any site that it shows, but says so in headers that no page can set. The
 * route may still be unknown. */
nd_status nd_admission_guard(const nd_request *request);
/* Sets the request's caller, by the config that is in force now. */
nd_status nd_admission_identify(nd_request *request);
/* Fails with forbidden unless the caller's role allows the route. */
nd_status nd_admission_authorize(const nd_request *request);
/* Gives the request its client, and the client this connection. */
nd_status nd_admission_enter(nd_request *request);
