#include "tests/api/harness/guest.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/api/harness/calls.h"
#include "tests/support/check.h"

enum { LONGEST_ANSWER = 1024 };

void put_mappable(const char *name, api_tensor tensor)
{
    assert_status(
        PUT(text("%s?mappable=true&%s", buffer_path(name), raw_query(tensor)), raw(tensor)), 201);
}

api_reply map_view(const char *name)
{
    return assert_status(GET(text("%s?view=map", buffer_path(name))), 200);
}

static void close_descriptor(void *descriptor)
{
    close(*(int *)descriptor);
}

static int until_case_end(int descriptor)
{
    at_case_end(close_descriptor, scratch_copy(&descriptor, sizeof descriptor));
    return descriptor;
}

int guest_connect(api_reply view)
{
    const char *name = string_at(view, "socket");
    const size_t length = strlen(name);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (length >= sizeof address.sun_path) give_up("the socket's name is too long");
    memcpy(address.sun_path, name, length + 1);
    if (*name == '@') address.sun_path[0] = '\0';

    const int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0) give_up("no socket: %s", strerror(errno));
    until_case_end(connection);
    const struct timeval limit = {.tv_sec = patience()};
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    if (connect(connection, (const struct sockaddr *)&address,
                offsetof(struct sockaddr_un, sun_path) + length))
        give_up("cannot connect to %s: %s", name, strerror(errno));
    return connection;
}

void guest_send(int connection, const char *bytes)
{
    if (send(connection, bytes, strlen(bytes), MSG_NOSIGNAL) < 0)
        give_up("the daemon has hung up on its guest: %s", strerror(errno));
}

api_answer guest_answer(int connection)
{
    char *line = scratch(LONGEST_ANSWER);
    api_answer answer = {line, -1};
    for (ssize_t got = 1; got > 0 && !strchr(line, '\n');) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
        struct iovec rest = {line + strlen(line), LONGEST_ANSWER - strlen(line)};
        struct msghdr message = {.msg_iov = &rest,
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof control};
        got = recvmsg(connection, &message, MSG_CMSG_CLOEXEC);
        if (got < 0 && errno == EAGAIN) give_up("the daemon does not answer its guest");
        const struct cmsghdr *rights = got > 0 ? CMSG_FIRSTHDR(&message) : NULL;
        if (!rights) continue;
        memcpy(&answer.descriptor, CMSG_DATA(rights), sizeof(int));
        until_case_end(answer.descriptor);
    }
    return answer;
}

api_answer present(api_reply view, const char *ticket)
{
    const int connection = guest_connect(view);
    guest_send(connection, text("%s\n", ticket));
    return guest_answer(connection);
}

int redeem(api_reply view)
{
    const api_answer answer = present(view, string_at(view, "ticket"));
    if (strcmp(answer.line, "ok\n") || answer.descriptor < 0)
        give_up("the ticket got no descriptor: %s", answer.line);
    return answer.descriptor;
}

static void unmap(void *argument)
{
    const api_tensor *slab = argument;
    munmap(slab->data, slab->bytes);
}

api_tensor mapped_slab(api_reply view)
{
    if (strcmp(string_at(view, "kind"), "memfd")) skip();
    api_tensor slab = zeros(U8, text("%.0f", number_at(view, "slab_bytes")));
    slab.data = mmap(NULL, slab.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, redeem(view), 0);
    if (slab.data == MAP_FAILED) give_up("cannot map the slab: %s", strerror(errno));
    at_case_end(unmap, scratch_copy(&slab, sizeof slab));
    return slab;
}

api_tensor mapped(const char *name)
{
    const api_reply view = map_view(name);
    api_tensor tensor = get_buffer(name);
    tensor.data = (char *)mapped_slab(view).data + (size_t)number_at(view, "offset");
    return tensor;
}
