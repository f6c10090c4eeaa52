/* A process on the daemon's host that maps its buffers. */
#pragma once

#include "tests/api/harness/http.h"

void put_mappable(const char *name, api_tensor tensor);
/* The reply to ?view=map. */
api_reply map_view(const char *name);

/* A connection to the view's socket, which closes at the end of the case. */
int guest_connect(api_reply view);

typedef struct {
    const char *line; /* "" if the daemon hung up without one */
    int descriptor;   /* or -1; it closes at the end of the case */
} api_answer;

void guest_send(int connection, const char *bytes);
api_answer guest_answer(int connection);
/* Presents a ticket, right or wrong, on a new connection. */
api_answer present(api_reply view, const char *ticket);
/* Redeems the view's own ticket, and gives the descriptor. */
int redeem(api_reply view);

/* These map memory with mmap until the end of the case, and skip it on a GPU. */

/* The view's whole slab, as u8. */
api_tensor mapped_slab(api_reply view);
/* The buffer itself: its data is the daemon's memory. */
api_tensor mapped(const char *name);
