#include "clients/c/client.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/parse.h"

#define DEFAULT_URL "http://127.0.0.1:7878"
#define DEFAULT_CONNECTIONS 8

static CURLcode curl_started;

static void start_curl(void)
{
    curl_started = curl_global_init(CURL_GLOBAL_DEFAULT);
}

/* NULL if it is neither given nor in the environment, or is empty. */
static const char *setting(const char *given, const char *variable)
{
    const char *value = given ? given : getenv(variable);
    return value && *value ? value : NULL;
}

static bool is_loopback(const char *host)
{
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
    return !strcasecmp(host, "localhost") || !strcmp(host, "[::1]");
}

static numd_status aim_at_host(numd_client *client, const char *url)
{
    if (!strstr(url, "://")) nd_text_print(&client->base, "http://");
    size_t length = strlen(url);
    while (length && url[length - 1] == '/')
        length--;
    nd_text_append(&client->base, url, length);
    CURLU *parts = client->base.failed ? NULL : curl_url();
    if (!parts) return nd_error_no_memory();

    const char *base = client->base.data;
    char *host = NULL;
    const bool valid = (!strncasecmp(base, "http://", 7) || !strncasecmp(base, "https://", 8)) &&
                       !strpbrk(base, "?#") && !curl_url_set(parts, CURLUPART_URL, base, 0) &&
                       !curl_url_get(parts, CURLUPART_HOST, &host, 0);
    client->local = valid && is_loopback(host);
    curl_free(host);
    curl_url_cleanup(parts);
    if (valid) return NUMD_OK;
    return nd_error_raise(
        NUMD_INVALID, "\"%.200s\" is not a URL like http://HOST:PORT, https://HOST or unix:PATH",
        url);
}

static numd_status aim(numd_client *client, const char *url)
{
    nd_text_print(&client->url, "%s", url);
    if (client->url.failed) return nd_error_no_memory();
    if (strncmp(url, "unix:", 5)) return aim_at_host(client, url);

    client->socket = client->url.data + 5;
    client->local = true;
    if (!*client->socket) return nd_error_raise(NUMD_INVALID, "unix: needs a socket's path");
    nd_text_print(&client->base, "http://localhost");
    return client->base.failed ? nd_error_no_memory() : NUMD_OK;
}

static numd_status make_header(nd_text *line, const char *start, const char *value,
                               const char *what)
{
    if (!value) return NUMD_OK;
    for (const unsigned char *c = (const unsigned char *)value; *c; c++)
        if (*c <= ' ' || *c == 0x7f)
            return nd_error_raise(NUMD_INVALID, "the %s holds a space or a control character",
                                  what);
    nd_text_print(line, "%s%s", start, value);
    return line->failed ? nd_error_no_memory() : NUMD_OK;
}

static numd_status configure(numd_client *client, const char *url, const char *name,
                             const char *token)
{
    const char *staging = setting(NULL, "NUMD_STAGING");
    client->connections = DEFAULT_CONNECTIONS;
    client->may_stage = true;
    if (staging && nd_parse_bool(staging, &client->may_stage).code)
        return nd_error_raise(NUMD_INVALID, "NUMD_STAGING is 1 or 0, not \"%.100s\"", staging);
    ND_CLIENT_TRY(aim(client, url ? url : DEFAULT_URL));
    ND_CLIENT_TRY(make_header(&client->name_header, "X-Numd-Client: ", name, "client's name"));
    ND_CLIENT_TRY(numd_set_ca_file(client, setting(NULL, "NUMD_CA_FILE")));
    return make_header(&client->token_header, "Authorization: Bearer ", token, "token");
}

numd_status numd_open(const char *url, const char *name, const char *token, numd_client **out)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    ND_REQUIRE(out);
    *out = NULL;
    pthread_once(&once, start_curl);
    if (curl_started)
        return nd_error_raise(NUMD_CONNECTION, "libcurl cannot start: %s",
                              curl_easy_strerror(curl_started));

    numd_client *client = calloc(1, sizeof *client);
    if (!client) return nd_error_no_memory();
    const numd_status status =
        configure(client, setting(url, "NUMD_URL"), setting(name, "NUMD_CLIENT"),
                  setting(token, "NUMD_TOKEN"));
    if (status)
        numd_close(client);
    else
        *out = client;
    return status;
}

void numd_close(numd_client *client)
{
    if (!client) return;
    numd_set_staging(client, 0);
    nd_text_free(&client->ca_file);
    for (int i = 0; i < ND_MAX_CONNECTIONS; i++)
        curl_easy_cleanup(client->handles[i]);
    nd_text_free(&client->url);
    nd_text_free(&client->base);
    nd_text_free(&client->name_header);
    nd_text_free(&client->token_header);
    nd_json_free(&client->ops);
    free(client);
}

numd_status numd_set_connections(numd_client *client, int count)
{
    ND_REQUIRE(client);
    if (count < 1 || count > ND_MAX_CONNECTIONS)
        return nd_error_raise(NUMD_INVALID, "a client has 1 to %d connections, not %d",
                              ND_MAX_CONNECTIONS, count);
    client->connections = count;
    return NUMD_OK;
}

void numd_set_staging(numd_client *client, int allowed)
{
    if (!client) return;
    for (int i = 0; i < ND_MAX_CONNECTIONS; i++)
        nd_area_close(&client->areas[i]);
    client->may_stage = allowed;
    client->largest_area = 0;
    client->next_probe = 0;
}

numd_status numd_set_ca_file(numd_client *client, const char *path)
{
    ND_REQUIRE(client);
    nd_text copy = {0};
    if (path && *path) nd_text_print(&copy, "%s", path);
    if (copy.failed) return nd_error_no_memory();
    nd_text_free(&client->ca_file);
    client->ca_file = copy;
    return NUMD_OK;
}

void numd_set_progress(numd_client *client, numd_progress progress, void *context)
{
    if (!client) return;
    client->progress = progress;
    client->progress_context = context;
}

const char *numd_version(void)
{
    return ND_VERSION;
}
