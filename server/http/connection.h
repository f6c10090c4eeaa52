/* Takes each request of a connection from its first line to its reply. */
#pragma once

#include <microhttpd.h>

/* libmicrohttpd's callbacks, in the order of their calls. context is the nd_service. */
void nd_connection_notify(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode event);
void *nd_request_create(void *context, const char *target, struct MHD_Connection *connection);
enum MHD_Result nd_request_advance(void *context, struct MHD_Connection *connection,
                                   const char *url, const char *method, const char *version,
                                   const char *data, size_t *length, void **state);
void nd_request_destroy(void *context, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode reason);
