#include "server/core/map_socket.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/core/slab.h"

/* One thread serves all peers. When this many have yet to send a ticket, the earliest is
 * disconnected, so those that never send one keep nobody out. A peer with a lease always stays. */
enum { MOST_WAITING = 64 };

#define LEASE_PREFIX "lease "

typedef struct {
    int socket; /* -1 if this entry is unused */
    char line[sizeof LEASE_PREFIX + ND_TICKET_LENGTH + 2];
    size_t length;
    uint64_t arrival;
    nd_lease lease;
} map_peer;

struct nd_map_socket {
    nd_memory *memory;
    int listener, stop, events;
    pthread_t thread;
    uint64_t arrivals;
    size_t most_waiting, leases, capacity;
    map_peer peers[];
};

static bool has_lease(const map_peer *peer)
{
    return peer->lease.slab.text[0];
}

static void disconnect(nd_map_socket *server, map_peer *peer)
{
    if (has_lease(peer)) {
        nd_lease_end(server->memory, &peer->lease);
        server->leases--;
    }
    if (peer->socket >= 0) close(peer->socket);
    *peer = (map_peer){.socket = -1};
}

static void send_line(int socket, char *line, int descriptor)
{
    union {
        char bytes[CMSG_SPACE(sizeof descriptor)];
        struct cmsghdr aligned;
    } control = {{0}};
    struct iovec text = {line, strlen(line)};
    struct msghdr message = {.msg_iov = &text, .msg_iovlen = 1};
    if (descriptor >= 0) {
        message.msg_control = control.bytes;
        message.msg_controllen = sizeof control.bytes;
        control.aligned.cmsg_level = SOL_SOCKET;
        control.aligned.cmsg_type = SCM_RIGHTS;
        control.aligned.cmsg_len = CMSG_LEN(sizeof descriptor);
        memcpy(CMSG_DATA(&control.aligned), &descriptor, sizeof descriptor);
    }
    sendmsg(socket, &message, MSG_NOSIGNAL);
}

/* Returns whether the connection stays open. */
static bool answer(nd_map_socket *server, map_peer *peer, const char *line)
{
    const bool asks = !strncmp(line, LEASE_PREFIX, strlen(LEASE_PREFIX));
    const char *ticket = asks ? line + strlen(LEASE_PREFIX) : line;
    if (has_lease(peer)) {
        nd_slab_redeem(server->memory, ticket, asks ? &peer->lease : NULL, NULL);
        return true;
    }
    const bool granted = asks && server->leases < server->capacity - server->most_waiting;
    int descriptor = -1;
    const nd_status st =
        nd_slab_redeem(server->memory, ticket, granted ? &peer->lease : NULL, &descriptor);
    server->leases += has_lease(peer);

    char text[sizeof st.message + 16];
    if (st.code)
        snprintf(text, sizeof text, "error: %s\n", st.message);
    else
        snprintf(text, sizeof text, has_lease(peer) ? "leased\n" : "ok\n");
    send_line(peer->socket, text, st.code ? -1 : descriptor);
    if (!st.code) close(descriptor);
    return has_lease(peer);
}

static void receive(nd_map_socket *server, map_peer *peer)
{
    const size_t room = sizeof peer->line - 1 - peer->length;
    const ssize_t got = recv(peer->socket, peer->line + peer->length, room, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (got > 0) peer->length += (size_t)got;
    peer->line[peer->length] = '\0';
    const char *newline = memchr(peer->line, '\n', peer->length);
    if (got > 0 && (size_t)got < room && !newline) return;

    /* The line has room for less than two tickets, so what follows this one is not whole. */
    const size_t used = newline ? (size_t)(newline - peer->line) + 1 : peer->length;
    peer->line[strcspn(peer->line, "\r\n")] = '\0';
    if (!answer(server, peer, peer->line) || got <= 0) {
        disconnect(server, peer);
        return;
    }
    peer->length -= used;
    memmove(peer->line, peer->line + used, peer->length);
}

/* Returns an unused entry, or that of the peer which has waited longest. */
static map_peer *choose_entry(nd_map_socket *server)
{
    map_peer *empty = NULL, *earliest = NULL;
    size_t waiting = 0;
    for (map_peer *peer = server->peers; peer < server->peers + server->capacity; peer++) {
        if (peer->socket < 0 && !empty) empty = peer;
        if (peer->socket < 0 || has_lease(peer)) continue;
        waiting++;
        if (!earliest || peer->arrival < earliest->arrival) earliest = peer;
    }
    return waiting < server->most_waiting ? empty : earliest;
}

static bool watch(const nd_map_socket *server, int descriptor, void *tag)
{
    struct epoll_event event = {EPOLLIN, {.ptr = tag}};
    return !epoll_ctl(server->events, EPOLL_CTL_ADD, descriptor, &event);
}

static void accept_peer(nd_map_socket *server)
{
    const int socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE) usleep(10000); /* the wait would end at once */
        return;
    }
    map_peer *peer = choose_entry(server);
    disconnect(server, peer);
    peer->socket = peer->lease.socket = socket;
    peer->arrival = ++server->arrivals;
    if (!watch(server, socket, peer)) disconnect(server, peer);
}

static void *serve(void *context)
{
    nd_map_socket *server = context;
    for (;;) {
        struct epoll_event event;
        if (epoll_wait(server->events, &event, 1, -1) < 1) continue;
        if (event.data.ptr == &server->stop) return NULL;
        if (event.data.ptr == &server->listener)
            accept_peer(server);
        else
            receive(server, event.data.ptr);
    }
}

static void free_server(nd_map_socket *server)
{
    if (server->stop >= 0) close(server->stop);
    if (server->events >= 0) close(server->events);
    free(server);
}

nd_status nd_map_socket_start(nd_memory *memory, int socket, size_t connections,
                              nd_map_socket **out)
{
    nd_map_socket *server = malloc(sizeof *server + connections * sizeof(map_peer));
    if (!server) return nd_no_host_memory();
    *server = (nd_map_socket){.memory = memory,
                              .listener = socket,
                              .stop = eventfd(0, EFD_CLOEXEC),
                              .events = epoll_create1(EPOLL_CLOEXEC),
                              .most_waiting = ND_MIN(MOST_WAITING, connections / 2),
                              .capacity = connections};
    for (size_t i = 0; i < server->capacity; i++)
        server->peers[i] = (map_peer){.socket = -1};
    if (!watch(server, server->stop, &server->stop) || !watch(server, socket, &server->listener) ||
        pthread_create(&server->thread, NULL, serve, server)) {
        free_server(server);
        return nd_fail(ND_UNAVAILABLE, "the map socket's thread cannot be started");
    }
    *out = server;
    return nd_ok();
}

void nd_map_socket_stop(nd_map_socket *server)
{
    if (!server) return;
    eventfd_write(server->stop, 1);
    pthread_join(server->thread, NULL);
    for (size_t i = 0; i < server->capacity; i++)
        disconnect(server, &server->peers[i]);
    free_server(server);
}
