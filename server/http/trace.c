#include "server/http/trace.h"

#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "server/core/log.h"

/* All connections share one lock on usage, so they do not take it for every piece. */
#define MOST_PENDING ND_MIB

/* What does not fit is left off, and "..." says so. */
static void encode(char *out, size_t capacity, const char *text, size_t length)
{
    size_t used = 0, at = 0;
    for (; at < length && used + sizeof "%00..." <= capacity; at++) {
        const unsigned char byte = (unsigned char)text[at];
        if (byte > ' ' && byte < 0x7f && !strchr("\"\\=<>", byte))
            out[used++] = (char)byte;
        else
            used += (size_t)snprintf(out + used, capacity - used, "%%%02X", byte);
    }
    snprintf(out + used, capacity - used, "%s", at < length ? "..." : "");
}

void nd_trace_begin(nd_trace *trace, nd_usage *usage, bool logs, const char *target)
{
    trace->usage = usage;
    trace->logs = logs;
    if (!logs) return;
    trace->started_at = nd_now();
    /* A whole URL could hold a password before its host. */
    if (target[0] == '/') encode(trace->path, sizeof trace->path, target, strcspn(target, "?#"));
}

void nd_trace_set_method(nd_trace *trace, const char *method)
{
    encode(trace->method, sizeof trace->method, method, strlen(method));
}

void nd_trace_flush(nd_trace *trace, const char *client)
{
    const nd_use use = trace->pending;
    trace->pending = (nd_use){0};
    if (use.request || use.received || use.sent) nd_usage_add(trace->usage, client, use);
}

void nd_trace_add_bytes(nd_trace *trace, const char *client, uint64_t received, uint64_t sent)
{
    if (!strcmp(trace->method, MHD_HTTP_METHOD_HEAD)) sent = 0; /* its body is made, but stays */
    trace->received += received;
    trace->sent += sent;
    trace->pending.received += received;
    trace->pending.sent += sent;
    if (trace->pending.received + trace->pending.sent >= MOST_PENDING)
        nd_trace_flush(trace, client);
}

void nd_trace_count(nd_trace *trace, const char *client, nd_request_kind kind)
{
    trace->counted = true;
    trace->status = kind.status;
    trace->pending.request = &kind;
    nd_trace_flush(trace, client);
}

/* The name is empty for a Unix socket. */
static void name_peer(struct MHD_Connection *connection, char *out, socklen_t capacity)
{
    const struct sockaddr *peer =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    const int family = peer ? peer->sa_family : AF_UNSPEC;
    const socklen_t size =
        family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    if ((family != AF_INET && family != AF_INET6) ||
        getnameinfo(peer, size, out, capacity, NULL, 0, NI_NUMERICHOST))
        out[0] = '\0';
}

static const char *or_dash(const char *text)
{
    return text[0] ? text : "-";
}

void nd_trace_log(const nd_trace *trace, const char *client, struct MHD_Connection *connection,
                  bool whole)
{
    if (!trace->logs) return;
    char peer[64], date[32], status[16] = "none";
    struct timespec now;
    name_peer(connection, peer, sizeof peer);
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(date, sizeof date, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    if (trace->status) snprintf(status, sizeof status, "%u", trace->status);
    nd_log("time=%s.%03ldZ peer=%s client=%s method=%s path=%s status=%s "
           "received=%" PRIu64 " sent=%" PRIu64 " seconds=%.6f%s",
           date, now.tv_nsec / 1000000, or_dash(peer), client, or_dash(trace->method),
           or_dash(trace->path), status, trace->received, trace->sent, nd_now() - trace->started_at,
           whole ? "" : " cut=true");
}
