/* libmicrohttpd calls once with the headers, once for each piece of the body, and once at its end.
 * A reply can be queued only on the first call, which also closes the connection, or on the last.
 * So a failure in between is kept, and the rest of the body discarded. */
#include "server/http/connection.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>

#include "common/clock.h"
#include "server/http/admission.h"
#include "server/http/claims.h"
#include "server/http/headers.h"
#include "server/http/route.h"
#include "server/http/work.h"

/* A refused body up to this size is read to its end, which keeps the connection usable. */
#define WORTH_DISCARDING ND_MIB
/* How much of a body that never states its length is discarded before hanging up. */
#define MOST_DISCARDED (4 * ND_GIB)
#define LINGER_SECONDS 60
#define LINGER_IDLE_MILLISECONDS 2000

/* ---- With the headers ---- */

static enum MHD_Result count_framing(void *count, enum MHD_ValueKind kind, const char *name,
                                     const char *value)
{
    (void)kind, (void)value;
    *(int *)count += !strcasecmp(name, MHD_HTTP_HEADER_CONTENT_LENGTH) ||
                     !strcasecmp(name, MHD_HTTP_HEADER_TRANSFER_ENCODING);
    return MHD_YES;
}

/* libmicrohttpd lets through framing that a proxy in front might read differently. */
static nd_status read_length(nd_request *request)
{
    const char *length = nd_request_header(request, MHD_HTTP_HEADER_CONTENT_LENGTH);
    const char *coding = nd_request_header(request, MHD_HTTP_HEADER_TRANSFER_ENCODING);
    int framings = 0;
    MHD_get_connection_values(request->connection, MHD_HEADER_KIND, count_framing, &framings);
    request->length = ND_UNKNOWN_LENGTH;
    if (framings > 1)
        return nd_fail(ND_BAD_REQUEST,
                       "a request may have one Content-Length or one Transfer-Encoding, not more");
    if (coding && strcasecmp(coding, "chunked"))
        return nd_fail(ND_BAD_REQUEST, "Transfer-Encoding can be chunked, not \"%.40s\"", coding);
    if (!coding)
        request->length = length ? ND_MIN(strtoull(length, NULL, 10), ND_UNKNOWN_LENGTH - 1) : 0;
    return nd_ok();
}

static nd_status check_instance(const nd_request *request)
{
    const char *expected = nd_request_header(request, "X-Numd-Instance");
    if (!expected || !strcmp(expected, request->service->registry->instance.text)) return nd_ok();
    return nd_fail(ND_RESTARTED,
                   "this is not instance %.40s: the daemon has restarted, and has lost whatever "
                   "was not in a snapshot",
                   expected);
}

static bool only_reads(const nd_route *route)
{
    return !strcmp(route->method, "GET");
}

/* An operator wants to see a daemon most when it is stopping or has faulted. */
static nd_status check_ready(const nd_request *request)
{
    const nd_route *route = request->route;
    const bool is_allowed_read = request->service->allows_reads && only_reads(route) &&
                                 nd_protocol_of(route->path) == ND_NATIVE_PROTOCOL;
    return route->ordering == ND_MONITORING || is_allowed_read ? nd_ok()
                                                               : nd_service_ready(request->service);
}

static nd_status find_route(nd_request *request, const char *method)
{
    ND_TRY(nd_uri_parse(request->target, &request->uri));
    return nd_route_find(request, method);
}

static nd_status read_preconditions(nd_request *request)
{
    const nd_route *route = request->route;
    request->preconditions = (nd_preconditions){
        .subject = route->subject,
        .reads = only_reads(route),
        .creates = !strcmp(route->method, "PUT") || route->subject == ND_ABOUT_STORED,
        .is_view = nd_uri_get(&request->uri, "view") != NULL};
    return nd_preconditions_read(&request->preconditions, request->connection);
}

static nd_status begin(nd_request *request, const char *method)
{
    ND_TRY(read_length(request));
    const nd_status found = find_route(request, method);
    const nd_route *route = request->route;
    ND_TRY(nd_admission_guard(request));
    if (route && route->ordering == ND_PROBE) {
        ND_TRY(check_instance(request));
        return read_preconditions(request);
    }
    /* This comes first, so that a caller without a valid token gets the same refusal whatever it
     * asks. */
    ND_TRY(nd_admission_identify(request));
    if (!route) return found;
    ND_TRY(nd_admission_authorize(request));
    ND_TRY(check_instance(request));
    ND_TRY(check_ready(request));
    if (route->ordering != ND_ADMINISTRATIVE && route->ordering != ND_MONITORING)
        ND_TRY(nd_admission_enter(request));
    ND_TRY(nd_route_check_query(route, &request->uri));
    ND_TRY(read_preconditions(request));
    ND_TRY(nd_route_check_name(route, request->name));
    if (request->client) ND_TRY(nd_request_take_area(request));
    return route->begin ? route->begin(request) : nd_ok();
}

static bool should_refuse_early(const nd_request *request)
{
    const bool asks_first =
        nd_header_lists(nd_request_header(request, MHD_HTTP_HEADER_EXPECT), "100-continue");
    const bool unwanted = asks_first || request->closes || request->failure.code == ND_TOO_LARGE;
    return request->length > (unwanted ? 0 : WORTH_DISCARDING);
}

/* ---- Counting ---- */

/* Watching the daemon is no client's work, or each scraper would show as a busy client. */
static const char *counted_client(const nd_request *request)
{
    return request->route && request->route->ordering == ND_MONITORING ? "" : request->caller.name;
}

/* A request is counted under its route's row, since a caller can make up any number of methods and
 * paths. */
static void count(nd_request *request, unsigned status)
{
    static const nd_route unknown = {"other", "other"};
    const nd_route *route = request->route ? request->route : &unknown;
    nd_trace_count(&request->trace, counted_client(request),
                   (nd_request_kind){route->method, route->path, status});
}

static void count_bytes(nd_request *request, uint64_t received, uint64_t sent)
{
    *nd_watch_meter(request->watch) += received + sent;
    nd_trace_add_bytes(&request->trace, counted_client(request), received, sent);
}

/* The caller may scrape as soon as it has the reply's end, so nothing stays pending past that. */
static void count_sent(void *context, uint64_t bytes, bool ends)
{
    nd_request *request = context;
    count_bytes(request, 0, bytes);
    if (ends) nd_trace_flush(&request->trace, counted_client(request));
}

static void end_trace(nd_request *request, bool completed)
{
    nd_trace *trace = &request->trace;
    if (trace->counted)
        nd_trace_flush(trace, counted_client(request));
    else
        count(request, 0);
    nd_trace_log(trace, request->caller.name, request->connection, completed);
}

/* ---- The end ---- */

/* Frees what the request holds. That happens before the reply leaves, so that the caller's next
 * request finds it all free. */
static void release(nd_request *request)
{
    nd_body_close(&request->body);
    nd_preconditions_free(&request->preconditions);
    if (request->work) nd_work_destroy(&request->work->work);
    request->work = NULL;
    nd_reply_take_area(&request->reply, request->area);
    request->area = NULL;
    /* The turn is left only now, or the next one would find its blocks still shared. */
    nd_place_leave(&request->place);
    if (request->client) request->client->requests--;
    nd_client_drop(request->client);
    request->client = NULL;
}

/* A body can take long enough for the daemon to begin stopping, or for a token to be withdrawn. */
static nd_status readmit(nd_request *request)
{
    ND_TRY(check_ready(request));
    if (request->length == 0) return nd_ok();
    const nd_caller admitted = request->caller;
    ND_TRY(nd_admission_identify(request));
    if (strcmp(admitted.name, request->caller.name))
        return nd_fail(ND_FORBIDDEN, "the token has passed to another client during this request");
    return nd_admission_authorize(request);
}

/* A read without a subject is answered first, since only that shows whether it has a reply. */
static nd_status answer_conditionally(nd_request *request)
{
    const nd_route *route = request->route;
    const nd_preconditions *preconditions = &request->preconditions;
    if (!nd_preconditions_given(preconditions) || route->ordering == ND_QUEUED ||
        route->subject == ND_ABOUT_STORED)
        return route->answer(request);

    const bool named = route->subject != ND_ABOUT_NOTHING;
    if (!named) ND_TRY(route->answer(request));
    nd_tag tag;
    const nd_status st = nd_preconditions_check(preconditions, request->client,
                                                named ? request->name : request->uri.path, &tag);
    if (!st.code) return named ? route->answer(request) : st;
    nd_reply_free(&request->reply);
    if (st.code != ND_EXISTS || !preconditions->reads) return st;
    request->reply.status = MHD_HTTP_NOT_MODIFIED;
    if (tag.text[0]) nd_reply_tag(&request->reply, tag);
    return nd_ok();
}

static nd_status answer(nd_request *request)
{
    const nd_ordering ordering = request->route->ordering;
    if (ordering != ND_PROBE) ND_TRY(readmit(request));
    /* The place is taken before the body is parsed, since that can take long enough for a later
     * request to overtake. */
    if (ordering == ND_IN_TURN || ordering == ND_QUEUED) {
        if (!request->is_gated) nd_request_follow_gates(request);
        nd_place_take(&request->place, &request->client->queue);
    }
    ND_TRY(nd_body_finish(&request->body));
    if (ordering == ND_IN_TURN) nd_place_await_turn(&request->place);
    if (request->route->subject == ND_ABOUT_OPTIMIZER && !only_reads(request->route)) {
        const nd_key key = nd_optimizer_key(request->name, ND_ALONE);
        ND_TRY(nd_request_check_claims(request, &key));
    }
    return answer_conditionally(request);
}

static enum MHD_Result respond(nd_request *request)
{
    nd_service *service = request->service;
    request->replying = true;
    service->replying++;
    service->answering++;
    nd_watch_enter(request->watch, ND_WORKING);
    nd_status outcome = request->failure.code ? request->failure : answer(request);
    if (!outcome.code && request->client)
        outcome = nd_reply_charge(&request->reply, request->client, only_reads(request->route));
    if (!request->client) request->closes |= nd_watchdog_is_crowded(service->watchdog);
    release(request);

    request->reply.flat_error = nd_protocol_of(request->target) == ND_INFERENCE_PROTOCOL;
    if (service->stopping || request->closes)
        nd_reply_header(&request->reply, MHD_HTTP_HEADER_CONNECTION, "close");
    nd_reply_header(&request->reply, "X-Numd-Instance", "%s", service->registry->instance.text);
    unsigned http_status;
    struct MHD_Response *response =
        nd_reply_finish(&request->reply, outcome, nd_request_limits(request)->max_json,
                        (nd_meter){count_sent, request}, &http_status);
    count(request, response ? http_status : 0);
    nd_watch_enter(request->watch, ND_SENDING);
    service->answering--;
    if (!response) return MHD_NO;

    const enum MHD_Result queued = MHD_queue_response(request->connection, http_status, response);
    MHD_destroy_response(response);
    return queued;
}

/* Closing a socket that has unread data resets it, and a caller that is still sending would get
 * that instead of the reply. So read on until it has noticed. */
static void linger(const nd_request *request)
{
    struct pollfd socket = {.fd = nd_connection_socket(request->connection), .events = POLLIN};
    shutdown(socket.fd, SHUT_WR);
    char ignored[64 * 1024];
    const bool anonymous = !request->caller.name[0];
    const double give_up =
        nd_now() +
        (anonymous ? (double)nd_request_limits(request)->header_timeout : LINGER_SECONDS);
    while (nd_now() < give_up && poll(&socket, 1, LINGER_IDLE_MILLISECONDS) > 0)
        if (recv(socket.fd, ignored, sizeof ignored, 0) <= 0) break;
}

/* ---- The callbacks ---- */

void nd_connection_notify(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode event)
{
    nd_service *service = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED)
        nd_watch_end(*state);
    else
        *state = nd_watch_begin(service->watchdog, nd_connection_socket(connection));
}

void *nd_request_create(void *context, const char *target, struct MHD_Connection *connection)
{
    nd_watch *watch =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!watch) return NULL;
    nd_watch_enter(watch, ND_AWAITING_HEADERS);
    if (!target) target = "";
    const size_t size = strlen(target) + 1;
    nd_request *request = calloc(1, sizeof *request + size);
    if (!request) return NULL;
    nd_service *service = request->service = context;
    request->connection = connection;
    request->watch = watch;
    memcpy(request->target, target, size);
    nd_trace_begin(&request->trace, service->registry->usage, service->log_requests, target);
    return request;
}

enum MHD_Result nd_request_advance(void *context, struct MHD_Connection *connection,
                                   const char *url, const char *method, const char *version,
                                   const char *data, size_t *length, void **state)
{
    (void)context, (void)connection, (void)url, (void)version;
    nd_request *request = *state;
    if (!request) return MHD_NO;
    if (request->replying) {
        *length = 0;
        return MHD_YES;
    }

    if (!request->begun) {
        request->begun = true;
        nd_trace_set_method(&request->trace, method);
        nd_watch_enter(request->watch, ND_WORKING);
        request->failure = begin(request, method);
        nd_watch_enter(request->watch, ND_RECEIVING);
        if (!request->failure.code) return MHD_YES;
        release(request);
        request->refused_early = should_refuse_early(request);
        return request->refused_early ? respond(request) : MHD_YES;
    }
    if (*length == 0) return respond(request);

    count_bytes(request, *length, 0);
    if (request->failure.code) {
        request->discarded += *length;
    } else {
        request->failure = nd_body_feed(&request->body, data, *length);
        if (request->failure.code) release(request);
    }
    *length = 0;
    const bool endless =
        request->length == ND_UNKNOWN_LENGTH && request->discarded > MOST_DISCARDED;
    return endless ? MHD_NO : MHD_YES;
}

void nd_request_destroy(void *context, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode reason)
{
    (void)connection;
    nd_service *service = context;
    nd_request *request = *state;
    if (!request) return;
    release(request);
    nd_reply_free(&request->reply);
    if (request->replying) service->replying--;
    const bool completed = reason == MHD_REQUEST_TERMINATED_COMPLETED_OK;
    end_trace(request, completed);
    const bool stays = completed && !request->closes && !request->refused_early;
    nd_watch_enter(request->watch, stays ? ND_IDLE : ND_CLOSING);
    nd_memory_trim(&service->registry->memory);
    if (completed && request->refused_early) linger(request);
    free(request);
    *state = NULL;
}
