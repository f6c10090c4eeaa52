#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/transport/bench.h"

enum { SHORT_REPLY = 4096, DRAIN_BYTES = 1 << 20 };

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
}

static int without_delay(int socket)
{
    if (socket < 0 || setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)))
        give_up("no socket: %s", strerror(errno));
    return socket;
}

int connect_to(int port)
{
    const struct sockaddr_in address = loopback(port);
    const int made = without_delay(socket(AF_INET, SOCK_STREAM, 0));
    if (connect(made, (const struct sockaddr *)&address, sizeof address))
        give_up("cannot connect: %s", strerror(errno));
    return made;
}

void send_all(int socket, const void *bytes, size_t length)
{
    for (size_t at = 0; at < length;) {
        const ssize_t sent = send(socket, (const char *)bytes + at, length - at, MSG_NOSIGNAL);
        if (sent < 0) give_up("cannot send: %s", strerror(errno));
        at += sent;
    }
}

void add_http_head(nd_text *text, const char *method_and_target, const char *client,
                   const char *content_type, uint64_t body_length)
{
    nd_text_print(text,
                  "%s HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Numd-Client: %s\r\nContent-Type: %s\r\n"
                  "Content-Length: %" PRIu64 "\r\n\r\n",
                  method_and_target, client, content_type, body_length);
    if (text->failed) give_up("out of memory");
}

size_t await_http_reply(int socket)
{
    char reply[SHORT_REPLY];
    size_t have = 0;
    for (size_t whole = SIZE_MAX; have < whole;) {
        const ssize_t got = recv(socket, reply + have, sizeof reply - 1 - have, 0);
        if (got <= 0) give_up("the reply is cut short, too long or without a Content-Length");
        have += got;
        reply[have] = '\0';
        const char *gap = strstr(reply, "\r\n\r\n"), *length = strstr(reply, "Content-Length:");
        if (gap && length) whole = gap + 4 - reply + strtoul(strchr(length, ':') + 1, NULL, 10);
    }
    if (strncmp(reply, "HTTP/1.1 20", 11)) give_up("numd replied %s", reply);
    return have;
}

struct raw_peer {
    int near, far;
    uint64_t request_length;
    size_t reply_length;
    pthread_t thread;
    char drain[DRAIN_BYTES];
};

/* False if the connection ends first. */
static bool drop_bytes(int socket, uint64_t length, char *room, size_t capacity)
{
    for (ssize_t got; length; length -= got)
        if ((got = recv(socket, room, ND_MIN(length, capacity), 0)) <= 0) return false;
    return true;
}

static void *answer(void *argument)
{
    raw_peer *peer = argument;
    while (drop_bytes(peer->far, peer->request_length, peer->drain, sizeof peer->drain))
        send_all(peer->far, peer->drain, peer->reply_length);
    return NULL;
}

raw_peer *raw_peer_start(uint64_t request_length, size_t reply_length)
{
    raw_peer *peer = calloc(1, sizeof *peer);
    struct sockaddr_in address = loopback(0);
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (!peer || listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) ||
        listen(listener, 1) ||
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}))
        give_up("cannot listen: %s", strerror(errno));
    peer->near = connect_to(ntohs(address.sin_port));
    peer->far = without_delay(accept(listener, NULL, NULL));
    close(listener);
    peer->request_length = request_length;
    peer->reply_length = reply_length;
    if (pthread_create(&peer->thread, NULL, answer, peer)) give_up("cannot start a thread");
    return peer;
}

void raw_peer_exchange(const raw_peer *peer, const void *request)
{
    char reply[SHORT_REPLY];
    send_all(peer->near, request, peer->request_length);
    if (!drop_bytes(peer->near, peer->reply_length, reply, sizeof reply)) give_up("the peer left");
}

void raw_peer_stop(raw_peer *peer)
{
    close(peer->near);
    pthread_join(peer->thread, NULL);
    close(peer->far);
    free(peer);
}
