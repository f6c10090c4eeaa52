/* Ends the daemon in good order. The first SIGTERM or SIGINT finishes the queues and saves, however
 * many tries that takes. A second drops the work that is left, and tries to save once more. */
#pragma once

#include "server/http/server.h"

/* At the start. A signal that comes before nd_stop_when_asked is acted on then. */
void nd_stop_catch_signals(void);

/* Waits for a signal or a fault of the device, and then stops the server and frees it. If
 * *abandoned is set, work is still running and the server is left as it is: nothing may be closed
 * then, and the process must end at once. */
nd_status nd_stop_when_asked(nd_server *server, const nd_service *service, bool *abandoned);
