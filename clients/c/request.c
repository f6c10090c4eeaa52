#include "clients/c/request.h"

#include <stdio.h>
#include <string.h>

/* Past this size a body is worth a round trip to learn that it would be refused. */
#define ASK_FIRST_BYTES ND_MIB
/* Large enough to make system calls rare, and small enough to stay in a core's cache. */
#define SOCKET_BUFFER_BYTES ((long)ND_MIB)
#define CONNECT_SECONDS 10L
/* Shorter than the daemon's patience with an idle connection, so that a request does not cross
 * its closing. */
#define IDLE_SECONDS 5L

typedef struct {
    numd_client *client;
    const nd_request *request;
    nd_reply_head head;
    nd_text kept; /* a body that has no receiver */
    bool begun;
    int attempts;
    uint64_t metered;
    numd_status stopped; /* why a callback ended the exchange */
    char curl_message[CURL_ERROR_SIZE];
} exchange;

nd_request nd_buffer_request(const char *method, const char *name)
{
    nd_request request = {.method = method, .accept = ND_FORMAT_JSON};
    nd_text_print(&request.target, "/v1/buffers/");
    nd_target_escape(&request.target, name);
    return request;
}

void nd_target_escape(nd_text *target, const char *text)
{
    char *escaped = curl_easy_escape(NULL, text, 0);
    if (escaped)
        nd_text_append(target, escaped, strlen(escaped));
    else
        target->failed = true;
    curl_free(escaped);
}

void nd_target_query(nd_text *target, const char *key_mark, const char *key, const char *value_mark,
                     const char *value)
{
    const bool first = !target->data || !strchr(target->data, '?');
    nd_text_print(target, "%c%s", first ? '?' : '&', key_mark);
    nd_target_escape(target, key);
    nd_text_print(target, "=%s", value_mark);
    nd_target_escape(target, value);
}

void nd_meter_report(const numd_client *client, nd_meter *meter)
{
    const uint64_t done = meter->done;
    if (client->progress && !meter->cancelled &&
        client->progress(client->progress_context, ND_MIN(done, meter->total), meter->total))
        meter->cancelled = true;
}

numd_status nd_meter_check(const numd_client *client, const nd_request *request)
{
    if (request->connection == 0) nd_meter_report(client, request->meter);
    if (!request->meter->cancelled) return NUMD_OK;
    return nd_error_raise(NUMD_CANCELLED, "the transfer was cancelled");
}

void nd_meter_finish(const numd_client *client, const nd_meter *meter)
{
    if (client->progress) client->progress(client->progress_context, meter->total, meter->total);
}

numd_status nd_meter_conclude(const numd_client *client, const nd_meter *meter)
{
    if (meter->cancelled) return nd_error_raise(NUMD_CANCELLED, "the transfer was cancelled");
    nd_meter_finish(client, meter);
    return NUMD_OK;
}

static bool succeeded(const exchange *ex)
{
    return ex->head.status >= 200 && ex->head.status < 300;
}

static numd_status refuse_stranger(const exchange *ex)
{
    return nd_error_raise(NUMD_BAD_REPLY, "the server at %s is not numd", ex->client->url.data);
}

static numd_status begin_receiving(exchange *ex)
{
    const nd_receiver *receiver = &ex->request->receiver;
    if (ex->begun || !receiver->begin) return NUMD_OK;
    ex->begun = true;
    return receiver->begin(receiver->context, &ex->head);
}

static numd_status receive(exchange *ex, const char *bytes, size_t length)
{
    const nd_receiver *receiver = &ex->request->receiver;
    if (succeeded(ex) && receiver->write) {
        if (!ex->head.instance[0]) return refuse_stranger(ex);
        ND_CLIENT_TRY(begin_receiving(ex));
        return receiver->write(receiver->context, bytes, length);
    }
    if (ex->kept.length + length > ND_MAX_JSON_REPLY)
        return nd_error_raise(NUMD_BAD_REPLY, "the reply is too long to be numd's");
    nd_text_append(&ex->kept, bytes, length);
    return ex->kept.failed ? nd_error_no_memory() : NUMD_OK;
}

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
    exchange *ex = context;
    nd_reply_head_add(&ex->head, line, size * count);
    return size * count;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    exchange *ex = context;
    ex->stopped = receive(ex, bytes, size * count);
    return ex->stopped ? 0 : size * count;
}

static size_t on_read(char *dst, size_t size, size_t count, void *context)
{
    exchange *ex = context;
    size_t length = 0;
    ex->stopped = nd_error_adopt(nd_encoder_read(ex->request->encoder, dst, size * count, &length),
                                 ex->request->from_file ? NUMD_FILE : NUMD_INVALID);
    return ex->stopped ? CURL_READFUNC_ABORT : length;
}

static int on_progress(void *context, curl_off_t to_receive, curl_off_t received,
                       curl_off_t to_send, curl_off_t sent)
{
    (void)to_receive, (void)to_send;
    exchange *ex = context;
    nd_meter *meter = ex->request->meter;
    const uint64_t moved = ND_MAX((uint64_t)(meter->inbound ? received : sent), ex->metered);
    if (!meter->is_manual) meter->done += moved - ex->metered;
    ex->metered = moved;

    const numd_status status = nd_meter_check(ex->client, ex->request);
    if (status) ex->stopped = status;
    return status != NUMD_OK;
}

static int on_attempt(void *context, char *peer, char *self, int peer_port, int self_port)
{
    (void)peer, (void)self, (void)peer_port, (void)self_port;
    exchange *ex = context;
    if (ex->attempts++ == 0 || !(ex->request->once || ex->request->encoder))
        return CURL_PREREQFUNC_OK;
    ex->stopped = nd_error_raise(
        NUMD_CONNECTION, "numd at %s hung up before it replied; the request may have taken effect",
        ex->client->url.data);
    return CURL_PREREQFUNC_ABORT;
}

/* NULL if memory runs out. */
static struct curl_slist *list_headers(const numd_client *client, const nd_request *request)
{
    char accept[64], content_type[64] = "Content-Type:";
    snprintf(accept, sizeof accept, "Accept: %s", nd_format_media_type(request->accept));
    if (request->content_type)
        snprintf(content_type, sizeof content_type, "Content-Type: %s",
                 nd_format_media_type(request->content_type));
    const char *expect = request->length > ASK_FIRST_BYTES ? "Expect: 100-continue" : "Expect:";
    const char *lines[] = {accept,
                           content_type,
                           expect,
                           client->name_header.data,
                           client->token_header.data,
                           request->headers[0],
                           request->headers[1],
                           request->staging_headers[0],
                           request->staging_headers[1]};

    struct curl_slist *list = NULL;
    for (size_t i = 0; i < ND_COUNT(lines); i++) {
        if (!lines[i]) continue;
        struct curl_slist *longer = curl_slist_append(list, lines[i]);
        if (!longer) {
            curl_slist_free_all(list);
            return NULL;
        }
        list = longer;
    }
    return list;
}

/* Options that copy a string can fail. The others, here and below, cannot. */
static bool set_route(CURL *curl, const numd_client *client, const char *method, const char *url)
{
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_MAXAGE_CONN, IDLE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    return !curl_easy_setopt(curl, CURLOPT_URL, url) &&
           !curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, method) &&
           !curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, client->socket) &&
           !curl_easy_setopt(curl, CURLOPT_PROXY, client->local ? "" : NULL);
}

static bool set_trust(CURL *curl, const numd_client *client)
{
    if (!client->ca_file.length) return true;
    curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
    return !curl_easy_setopt(curl, CURLOPT_CAINFO, client->ca_file.data);
}

static void set_body(CURL *curl, exchange *ex)
{
    const nd_request *request = ex->request;
    if (!request->body && !request->encoder) return;
    curl_easy_setopt(curl, CURLOPT_POST, 1L);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->length);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request->body);
    curl_easy_setopt(curl, CURLOPT_READFUNCTION, on_read);
    curl_easy_setopt(curl, CURLOPT_READDATA, ex);
}

static void set_callbacks(CURL *curl, exchange *ex)
{
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, ex->curl_message);
    curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, SOCKET_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, SOCKET_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_PREREQFUNCTION, on_attempt);
    curl_easy_setopt(curl, CURLOPT_PREREQDATA, ex);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, ex);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, ex);
    if (!ex->request->meter || !ex->client->progress) return;
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, ex);
}

static numd_status explain_breakdown(const exchange *ex, CURLcode result)
{
    const char *url = ex->client->url.data;
    const char *cause = ex->curl_message[0] ? ex->curl_message : curl_easy_strerror(result);
    if (result == CURLE_OUT_OF_MEMORY) return nd_error_no_memory();
    if (result == CURLE_COULDNT_CONNECT)
        return nd_error_raise(NUMD_CONNECTION, "cannot connect to numd at %s; is it running?", url);
    if (result == CURLE_PEER_FAILED_VERIFICATION)
        return nd_error_raise(NUMD_CONNECTION,
                              "cannot trust numd at %s: %s; NUMD_CA_FILE names a private authority",
                              url, cause);
    if (ex->attempts == 0)
        return nd_error_raise(NUMD_CONNECTION, "cannot reach numd at %s: %s", url, cause);
    return nd_error_raise(NUMD_CONNECTION, "lost the connection to numd at %s: %s", url, cause);
}

static numd_status conclude(exchange *ex, CURLcode result)
{
    if (ex->stopped) return ex->stopped;
    /* A refusal counts even if the daemon then hung up on the rest of the body. */
    if (ex->head.status >= 300 && (!result || ex->kept.length))
        return nd_reply_refusal(&ex->head, &ex->kept, ex->client->url.data);
    if (result) return explain_breakdown(ex, result);
    if (!succeeded(ex) || !ex->head.instance[0]) return refuse_stranger(ex);
    if (ex->request->receiver.write) return begin_receiving(ex);
    return ex->request->json ? nd_reply_parse(&ex->kept, ex->request->json) : NUMD_OK;
}

static numd_status perform(numd_client *client, const nd_request *request, const char *url)
{
    CURL **handle = &client->handles[request->connection];
    if (!*handle) *handle = curl_easy_init();
    CURL *curl = *handle;
    if (!curl) return nd_error_no_memory();

    exchange ex = {.client = client, .request = request};
    struct curl_slist *headers = list_headers(client, request);
    CURLcode result = CURLE_OUT_OF_MEMORY;
    if (headers && set_route(curl, client, request->method, url) && set_trust(curl, client)) {
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, request->patience);
        set_body(curl, &ex);
        set_callbacks(curl, &ex);
        result = curl_easy_perform(curl);
    }
    curl_easy_reset(curl); /* it keeps its connection, and forgets what points into this frame */
    curl_slist_free_all(headers);
    const numd_status status = conclude(&ex, result);
    if (request->head) *request->head = ex.head;
    nd_text_free(&ex.kept);
    return status;
}

numd_status nd_request_send(numd_client *client, nd_request *request)
{
    nd_text url = {.failed = request->target.failed};
    nd_text_append(&url, client->base.data, client->base.length);
    nd_text_append(&url, request->target.data, request->target.length);
    nd_text_free(&request->target);
    const numd_status status =
        url.failed ? nd_error_no_memory() : perform(client, request, url.data);
    nd_text_free(&url);
    return status;
}

numd_status nd_request_json(numd_client *client, const char *path, nd_json *out)
{
    nd_request request = {.method = "GET", .accept = ND_FORMAT_JSON, .json = out};
    nd_text_print(&request.target, "%s", path);
    return nd_request_send(client, &request);
}
