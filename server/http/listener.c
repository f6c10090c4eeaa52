#include "server/http/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/parse.h"

#define UNIX_PREFIX "unix:"

static nd_status listen_at(const struct sockaddr *address, socklen_t size, const char *shown,
                           int *out)
{
    const int yes = 1;
    const int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) &&
        !bind(fd, address, size) && !listen(fd, SOMAXCONN)) {
        *out = fd;
        return nd_ok();
    }
    const nd_status st = nd_fail(ND_UNAVAILABLE, "cannot listen on %s: %s", shown, strerror(errno));
    if (fd >= 0) close(fd);
    return st;
}

/* A daemon that was killed leaves its socket file behind; a live one's, or any other file, stays.
 */
static void remove_stale_socket(const struct sockaddr_un *address)
{
    struct stat file;
    if (lstat(address->sun_path, &file) || !S_ISSOCK(file.st_mode)) return;
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0) return;
    if (connect(fd, (const struct sockaddr *)address, sizeof *address) && errno == ECONNREFUSED)
        unlink(address->sun_path);
    close(fd);
}

static nd_status open_unix(const char *path, nd_listener *out)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof address.sun_path)
        return nd_fail(ND_BAD_ARGUMENT, "a Unix socket's path must be 1 to %zu bytes long",
                       sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path) + 1);
    snprintf(out->url, sizeof out->url, UNIX_PREFIX "%s", path);
    if (path[0] == '@') {
        address.sun_path[0] = '\0';
        const socklen_t size = offsetof(struct sockaddr_un, sun_path) + strlen(path);
        return listen_at((struct sockaddr *)&address, size, out->url, &out->socket);
    }
    remove_stale_socket(&address);
    ND_TRY(listen_at((struct sockaddr *)&address, sizeof address, out->url, &out->socket));
    out->path = path;
    return nd_ok();
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

/* Returns -1 if the address has no valid port. */
static int64_t port_of(const char *address)
{
    const char *colon = strrchr(address, ':');
    int64_t port;
    return !colon || nd_parse_integer(colon + 1, &port).code || port > 65535 ? -1 : port;
}

static bool is_unix(const char *address)
{
    return !strncmp(address, UNIX_PREFIX, strlen(UNIX_PREFIX));
}

bool nd_is_any_port(const char *address)
{
    return !is_unix(address) && port_of(address) == 0;
}

static nd_status resolve(const char *address, struct addrinfo **out)
{
    const char *colon = strrchr(address, ':');
    if (port_of(address) < 0)
        return nd_fail(ND_BAD_ARGUMENT, "the address \"%.100s\" is neither HOST:PORT nor unix:PATH",
                       address);
    const int brackets = address[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets, address + brackets);

    const struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    const int error = getaddrinfo(*host ? host : "0.0.0.0", colon + 1, &hints, out);
    if (error)
        return nd_fail(ND_BAD_ARGUMENT, "cannot find the host \"%.100s\": %s", host,
                       gai_strerror(error));
    return nd_ok();
}

static void name_url(nd_listener *listener)
{
    struct sockaddr_storage bound = {0};
    socklen_t size = sizeof bound;
    char host[INET6_ADDRSTRLEN + 16] = "", port[8] = "";
    getsockname(listener->socket, (struct sockaddr *)&bound, &size);
    getnameinfo((struct sockaddr *)&bound, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(listener->url, sizeof listener->url,
             bound.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

static nd_status open_tcp(const char *address, bool open_to_all, nd_listener *out)
{
    struct addrinfo *found;
    ND_TRY(resolve(address, &found));
    /* Where a name has both kinds, as localhost does, IPv4 is the one that every client tries. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *other = found->ai_next; other; other = other->ai_next)
        if (chosen->ai_family != AF_INET && other->ai_family == AF_INET) chosen = other;

    out->loopback = is_loopback(chosen->ai_addr);
    const nd_status st =
        open_to_all || out->loopback
            ? listen_at(chosen->ai_addr, chosen->ai_addrlen, address, &out->socket)
            : nd_fail(ND_BAD_ARGUMENT,
                      "%.100s is not a loopback address, and anyone who reaches it could read and "
                      "change every client's buffers; give the clients tokens with --config, "
                      "or pass --insecure",
                      address);
    freeaddrinfo(found);
    if (!st.code) name_url(out);
    return st;
}

nd_status nd_listener_open(const char *address, bool open_to_all, nd_listener *out)
{
    *out = (nd_listener){.socket = -1};
    if (is_unix(address)) return open_unix(address + strlen(UNIX_PREFIX), out);
    return open_tcp(address, open_to_all, out);
}

nd_status nd_listener_open_public(const char *path, nd_listener *out)
{
    *out = (nd_listener){.socket = -1};
    ND_TRY(open_unix(path, out));
    if (out->path) chmod(path, 0666);
    return nd_ok();
}

void nd_listener_unlink(const nd_listener *listener)
{
    if (listener->path) unlink(listener->path);
}

void nd_listener_close(nd_listener *listener)
{
    if (listener->socket >= 0) close(listener->socket);
    nd_listener_unlink(listener);
    *listener = (nd_listener){.socket = -1};
}
