#include "server/core/usher.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/core/slab.h"

/* One thread serves all. When every seat is taken the longest-seated guest loses its own, so those
 * that never send a ticket keep nobody out. */
enum { SEATS = 64 };

typedef struct {
    int socket; /* -1 for an empty seat, which poll ignores */
    char line[ND_TICKET_LENGTH + 3];
    size_t length;
    uint64_t arrival;
} guest;

struct nd_usher {
    nd_memory *memory;
    int listener, stop;
    pthread_t thread;
    guest guests[SEATS];
    uint64_t arrivals;
};

static void show_out(guest *seat)
{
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

static void hear(nd_usher *usher, guest *seat)
{
    const size_t room = sizeof seat->line - 1 - seat->length;
    const ssize_t got = recv(seat->socket, seat->line + seat->length, room, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (got > 0) seat->length += (size_t)got;
    if (got > 0 && (size_t)got < room && !strchr(seat->line, '\n')) return;

    seat->line[strcspn(seat->line, "\r\n")] = '\0';
    int descriptor = -1;
    const nd_status st = nd_slab_redeem(usher->memory, seat->line, &descriptor);
    char answer[sizeof st.message + 16] = "ok\n";
    if (st.code) snprintf(answer, sizeof answer, "error: %s\n", st.message);
    send_line(seat->socket, answer, st.code ? -1 : descriptor);
    if (!st.code) close(descriptor);
    show_out(seat);
}

static void admit(nd_usher *usher)
{
    const int socket = accept4(usher->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) {
        if (errno == EMFILE || errno == ENFILE) usleep(10000); /* poll would return at once */
        return;
    }
    guest *seat = &usher->guests[0];
    for (size_t i = 1; i < SEATS; i++)
        if (usher->guests[i].arrival < seat->arrival) seat = &usher->guests[i];
    show_out(seat);
    seat->socket = socket;
    seat->arrival = ++usher->arrivals;
}

static void *serve(void *context)
{
    enum { LISTENER = SEATS, STOP };
    nd_usher *usher = context;
    for (;;) {
        struct pollfd watched[SEATS + 2] = {
            [LISTENER] = {usher->listener, POLLIN}, [STOP] = {usher->stop, POLLIN}};
        for (size_t i = 0; i < SEATS; i++)
            watched[i] = (struct pollfd){usher->guests[i].socket, POLLIN};
        if (poll(watched, ND_COUNT(watched), -1) < 0) continue;
        if (watched[STOP].revents) return NULL;
        for (size_t i = 0; i < SEATS; i++)
            if (watched[i].revents) hear(usher, &usher->guests[i]);
        if (watched[LISTENER].revents) admit(usher);
    }
}

nd_status nd_usher_start(nd_memory *memory, int socket, nd_usher **out)
{
    nd_usher *usher = malloc(sizeof *usher);
    if (!usher) return nd_no_host_memory();
    *usher = (nd_usher){.memory = memory, .listener = socket, .stop = eventfd(0, EFD_CLOEXEC)};
    for (size_t i = 0; i < SEATS; i++)
        usher->guests[i].socket = -1;
    if (usher->stop < 0 || pthread_create(&usher->thread, NULL, serve, usher)) {
        if (usher->stop >= 0) close(usher->stop);
        free(usher);
        return nd_fail(ND_UNAVAILABLE, "the map socket's thread cannot be started");
    }
    *out = usher;
    return nd_ok();
}

void nd_usher_stop(nd_usher *usher)
{
    if (!usher) return;
    eventfd_write(usher->stop, 1);
    pthread_join(usher->thread, NULL);
    for (size_t i = 0; i < SEATS; i++)
        show_out(&usher->guests[i]);
    close(usher->stop);
    free(usher);
}
