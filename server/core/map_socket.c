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

/* One thread serves all. When so many guests have yet to send a ticket, the earliest is shown out,
 * so those that never send one keep nobody out. A guest with a lease is never shown out. */
enum { MOST_WAITING = 64 };

#define LEASE_PREFIX "lease "

typedef struct {
    int socket; /* -1 for an empty seat */
    char line[sizeof LEASE_PREFIX + ND_TICKET_LENGTH + 2];
    size_t length;
    uint64_t arrival;
    nd_lease lease;
} guest;

struct nd_map_socket {
    nd_memory *memory;
    int listener, stop, events;
    pthread_t thread;
    uint64_t arrivals;
    size_t most_waiting, leases, seats;
    guest guests[];
};

static bool has_lease(const guest *seat)
{
    return seat->lease.slab.text[0];
}

static void show_out(nd_map_socket *server, guest *seat)
{
    if (has_lease(seat)) {
        nd_lease_end(server->memory, &seat->lease);
        server->leases--;
    }
    if (seat->socket >= 0) close(seat->socket);
    *seat = (guest){.socket = -1};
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

/* Gives whether the guest stays. */
static bool answer(nd_map_socket *server, guest *seat, const char *line)
{
    const bool asks = !strncmp(line, LEASE_PREFIX, strlen(LEASE_PREFIX));
    const char *ticket = asks ? line + strlen(LEASE_PREFIX) : line;
    if (has_lease(seat)) {
        nd_slab_redeem(server->memory, ticket, asks ? &seat->lease : NULL, NULL);
        return true;
    }
    const bool granted = asks && server->leases < server->seats - server->most_waiting;
    int descriptor = -1;
    const nd_status st =
        nd_slab_redeem(server->memory, ticket, granted ? &seat->lease : NULL, &descriptor);
    server->leases += has_lease(seat);

    char text[sizeof st.message + 16];
    if (st.code)
        snprintf(text, sizeof text, "error: %s\n", st.message);
    else
        snprintf(text, sizeof text, has_lease(seat) ? "leased\n" : "ok\n");
    send_line(seat->socket, text, st.code ? -1 : descriptor);
    if (!st.code) close(descriptor);
    return has_lease(seat);
}

static void hear(nd_map_socket *server, guest *seat)
{
    const size_t room = sizeof seat->line - 1 - seat->length;
    const ssize_t got = recv(seat->socket, seat->line + seat->length, room, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (got > 0) seat->length += (size_t)got;
    seat->line[seat->length] = '\0';
    const char *newline = memchr(seat->line, '\n', seat->length);
    if (got > 0 && (size_t)got < room && !newline) return;

    /* The line has room for less than two tickets, so what follows this one is not whole. */
    const size_t used = newline ? (size_t)(newline - seat->line) + 1 : seat->length;
    seat->line[strcspn(seat->line, "\r\n")] = '\0';
    if (!answer(server, seat, seat->line) || got <= 0) {
        show_out(server, seat);
        return;
    }
    seat->length -= used;
    memmove(seat->line, seat->line + used, seat->length);
}

/* An empty seat, or that of the guest who has waited longest. */
static guest *choose_seat(nd_map_socket *server)
{
    guest *empty = NULL, *earliest = NULL;
    size_t waiting = 0;
    for (guest *seat = server->guests; seat < server->guests + server->seats; seat++) {
        if (seat->socket < 0 && !empty) empty = seat;
        if (seat->socket < 0 || has_lease(seat)) continue;
        waiting++;
        if (!earliest || seat->arrival < earliest->arrival) earliest = seat;
    }
    return waiting < server->most_waiting ? empty : earliest;
}

static bool watch(const nd_map_socket *server, int descriptor, void *tag)
{
    struct epoll_event event = {EPOLLIN, {.ptr = tag}};
    return !epoll_ctl(server->events, EPOLL_CTL_ADD, descriptor, &event);
}

static void admit(nd_map_socket *server)
{
    const int socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE) usleep(10000); /* the wait would end at once */
        return;
    }
    guest *seat = choose_seat(server);
    show_out(server, seat);
    seat->socket = seat->lease.socket = socket;
    seat->arrival = ++server->arrivals;
    if (!watch(server, socket, seat)) show_out(server, seat);
}

static void *serve(void *context)
{
    nd_map_socket *server = context;
    for (;;) {
        struct epoll_event event;
        if (epoll_wait(server->events, &event, 1, -1) < 1) continue;
        if (event.data.ptr == &server->stop) return NULL;
        if (event.data.ptr == &server->listener)
            admit(server);
        else
            hear(server, event.data.ptr);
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
    nd_map_socket *server = malloc(sizeof *server + connections * sizeof(guest));
    if (!server) return nd_no_host_memory();
    *server = (nd_map_socket){.memory = memory,
                              .listener = socket,
                              .stop = eventfd(0, EFD_CLOEXEC),
                              .events = epoll_create1(EPOLL_CLOEXEC),
                              .most_waiting = ND_MIN(MOST_WAITING, connections / 2),
                              .seats = connections};
    for (size_t i = 0; i < server->seats; i++)
        server->guests[i] = (guest){.socket = -1};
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
    for (size_t i = 0; i < server->seats; i++)
        show_out(server, &server->guests[i]);
    free_server(server);
}
