/* The transport benchmark's sections, and what they share. Any failure ends the program. */
#pragma once

#include <stdio.h>

#include "clients/c/include/numd.h"
#include "common/clock.h"
#include "common/text.h"
#include "tests/support/daemon.h"

typedef struct {
    test_daemon daemon;
    int64_t shrink; /* divides every large tensor's size */
    int64_t order;  /* of the matrix that keeps the device busy */
} bench;

void bench_huge(const bench *b);
void bench_latency(const bench *b);
void bench_upload(const bench *b);
void bench_striping(const bench *b);
void bench_isolation(const bench *b);

_Noreturn void give_up(const char *format, ...) ND_PRINTF(1);

static inline void must(numd_status status)
{
    if (status) give_up("%s", numd_error_message());
}

numd_client *open_client(const bench *b, const char *name);

/* Sorts values. 0.5 is the median and 1 the largest. */
double quantile(double *values, size_t count, double fraction);

/* ---- Plain TCP on loopback ---- */

int connect_to(int port);
void send_all(int socket, const void *bytes, size_t length);

/* Appends a request's head to text. */
void add_http_head(nd_text *text, const char *method_and_target, const char *client,
                   const char *content_type, uint64_t body_length);
/* Reads one short reply, which must be a success, and returns its length with its head. */
size_t await_http_reply(int socket);

/* The peer that HTTP is measured against: a thread that reads request_length bytes, drops them,
 * and sends reply_length bytes, for as long as its one connection lasts. */
typedef struct raw_peer raw_peer;
raw_peer *raw_peer_start(uint64_t request_length, size_t reply_length);
void raw_peer_exchange(const raw_peer *peer, const void *request);
void raw_peer_stop(raw_peer *peer);
