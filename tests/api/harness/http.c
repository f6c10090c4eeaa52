#include "tests/api/harness/http.h"

#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/api/harness/suite.h"

static CURL *handle;

void http_disconnect(void)
{
    curl_easy_cleanup(handle);
    handle = NULL;
}

void add_header(api_request *request, const char *line)
{
    size_t used = 0;
    while (request->headers[used])
        if (++used == ND_COUNT(request->headers)) give_up("no room for the header %s", line);
    request->headers[used] = line;
}

const char *percent_encoded(const char *name)
{
    char *escaped = curl_easy_escape(NULL, name, 0);
    at_case_end(curl_free, escaped);
    return escaped;
}

const char *const *request_headers(api_request request)
{
    const char **lines = scratch((ND_COUNT(request.headers) + 5) * sizeof *lines), **next = lines;
    if (!request.anonymous) *next++ = text("X-Numd-Client: %s", current_client());
    if (request.body.type) *next++ = text("Content-Type: %s", request.body.type);
    if (request.accept) *next++ = text("Accept: %s", request.accept);
    if (request.chunked) *next++ = "Transfer-Encoding: chunked";
    for (size_t i = 0; i < ND_COUNT(request.headers) && request.headers[i]; i++)
        *next++ = request.headers[i];
    return lines;
}

const char *request_story(const char *method, api_request request)
{
    const char *story = text("%s %.120s", method, request.path);
    for (const char *const *line = request_headers(request); *line; line++)
        story = text("%s | %s", story, *line);
    if (!request.body.data) return story;

    char *start = scratch_copy(request.body.data, ND_MIN(request.body.length, 120));
    for (size_t i = 0; i < ND_MIN(request.body.length, 120); i++)
        if (start[i] < ' ' || start[i] > '~') start[i] = '.';
    return text("%s | %zu bytes: %s", story, request.body.length, start);
}

static void aim(const char *method, api_request request)
{
    const test_daemon *daemon = current_daemon();
    const char *origin = daemon->port ? daemon->url : "http://localhost";
    if (!daemon->port) curl_easy_setopt(handle, CURLOPT_UNIX_SOCKET_PATH, strchr(daemon->url, '/'));
    curl_easy_setopt(handle, CURLOPT_URL, origin);
    curl_easy_setopt(handle, CURLOPT_REQUEST_TARGET, request.path);
    curl_easy_setopt(handle, CURLOPT_PROXY, "");
    curl_easy_setopt(handle, CURLOPT_TIMEOUT, 2L * patience());
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, method);
    curl_easy_setopt(handle, CURLOPT_NOBODY, (long)!strcmp(method, "HEAD"));
    if (!request.body.data) return;
    curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request.body.length);
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request.body.data);
}

static struct curl_slist *header_list(api_request request)
{
    /* An empty value keeps libcurl from making one up. */
    struct curl_slist *list = request.body.type ? NULL : curl_slist_append(NULL, "Content-Type:");
    for (const char *const *line = request_headers(request); *line; line++)
        list = curl_slist_append(list, *line);
    return list;
}

/* Skips any "100 Continue". */
static const char *final_head(const char *heads)
{
    for (const char *next; (next = strstr(heads, "\r\n\r\nHTTP/"));)
        heads = next + 4;
    return heads;
}

api_reply http_send(const char *method, api_request request)
{
    const char *story = request_story(method, request);
    set_context(story);
    if (!handle && !(handle = curl_easy_init())) give_up("libcurl does not start");
    curl_easy_reset(handle);
    aim(method, request);

    char *heads = NULL, *data = NULL;
    size_t heads_length = 0, length = 0;
    FILE *head_stream = open_memstream(&heads, &heads_length);
    FILE *body_stream = open_memstream(&data, &length);
    struct curl_slist *headers = header_list(request);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, head_stream);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, body_stream);
    const CURLcode outcome = curl_easy_perform(handle);
    curl_slist_free_all(headers);
    fclose(head_stream);
    fclose(body_stream);
    at_case_end(free, heads);
    at_case_end(free, data);
    if (outcome) give_up("no reply: %s", curl_easy_strerror(outcome));

    const api_reply reply = make_reply(story, final_head(heads), data, length);
    header(reply, "X-Numd-Instance");
    return reply;
}
