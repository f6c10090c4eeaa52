/* The listening socket. */
#pragma once

#include "common/status.h"

typedef struct {
    int socket;
    char url[160];    /* with the port that was really given */
    const char *path; /* of a Unix socket, or NULL; borrowed from the address */
    bool loopback;    /* TCP, and only this machine can reach it */
} nd_listener;

/* address is HOST:PORT, [IPV6]:PORT or unix:PATH. One that is malformed, or that other machines
 * could reach without open_to_all, is bad_argument. */
nd_status nd_listener_open(const char *address, bool open_to_all, nd_listener *out);
/* Whether the address has port 0, and so is another at each start. */
bool nd_is_any_port(const char *address);
/* A Unix socket that any user may connect to. A leading @ makes its name abstract. */
nd_status nd_listener_open_public(const char *path, nd_listener *out);
void nd_listener_close(nd_listener *listener);
/* Removes a Unix socket's file, which the end of the process would leave behind. */
void nd_listener_unlink(const nd_listener *listener);
