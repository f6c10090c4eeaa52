#include "tests/api/harness/wire.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/api/harness/suite.h"

enum { RECEIVE_BUFFER = 256 * 1024, LONGEST_HEAD = 4096 };

void wire_close(api_wire *wire)
{
    if (wire->socket >= 0) close(wire->socket);
    wire->socket = -1;
}

static void close_at_end(void *wire)
{
    wire_close(wire);
}

api_wire *wire_open(void)
{
    api_wire *wire = scratch(sizeof *wire);
    *wire = (api_wire){socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "a new connection"};
    at_case_end(close_at_end, wire);

    const struct timeval limit = {.tv_sec = patience()};
    setsockopt(wire->socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(wire->socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(wire->socket, SOL_SOCKET, SO_RCVBUF, &(int){RECEIVE_BUFFER}, sizeof(int));
    setsockopt(wire->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons(current_daemon()->port),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    if (connect(wire->socket, (const struct sockaddr *)&address, sizeof address))
        give_up("cannot connect: %s", strerror(errno));
    return wire;
}

/* Both of these return false once the connection has ended, and fail the case if it hangs. */
static bool send_all(api_wire *wire, const char *bytes, size_t length)
{
    set_context(wire->story);
    for (ssize_t sent; length; bytes += sent, length -= sent) {
        sent = send(wire->socket, bytes, length, MSG_NOSIGNAL);
        if (sent < 0 && errno == EAGAIN) give_up("the daemon does not read");
        if (sent < 0) return false;
    }
    return true;
}

static bool receive_all(api_wire *wire, char *bytes, size_t length)
{
    for (ssize_t got; length; bytes += got, length -= got) {
        got = recv(wire->socket, bytes, length, 0);
        if (got < 0 && errno == EAGAIN) give_up("the daemon does not answer");
        if (got <= 0) return false;
    }
    return true;
}

bool wire_write(api_wire *wire, const char *bytes)
{
    return send_all(wire, bytes, strlen(bytes));
}

api_wire *wire_begin(api_wire *wire, const char *method, api_request request)
{
    const char *head = text("%s %s HTTP/1.1\r\nHost: 127.0.0.1:%d\r\n", method, request.path,
                            current_daemon()->port);
    for (const char *const *line = request_headers(request); *line; line++)
        head = text("%s%s\r\n", head, *line);
    if (request.body.data && !request.chunked)
        head = text("%sContent-Length: %zu\r\n", head, request.body.length);
    wire->story = request_story(method, request);
    wire->unsent = request.body;
    wire_write(wire, text("%s\r\n", head));
    return wire;
}

bool wire_send(api_wire *wire, size_t length)
{
    const api_body part = first_bytes(wire->unsent, ND_MIN(length, wire->unsent.length));
    if (part.length) wire->unsent = bytes_after(wire->unsent, part.length);
    return send_all(wire, part.data, part.length);
}

bool wire_stirs(api_wire *wire, int milliseconds)
{
    return poll(&(struct pollfd){.fd = wire->socket, .events = POLLIN}, 1, milliseconds) > 0;
}

api_reply wire_reply_head(api_wire *wire)
{
    set_context(wire->story);
    char *head = scratch(LONGEST_HEAD);
    for (size_t length = 0; length < 4 || strcmp(head + length - 4, "\r\n\r\n"); length++) {
        if (length == LONGEST_HEAD) give_up("the reply's head does not end");
        if (!receive_all(wire, head + length, 1)) return make_reply(wire->story, "", "", 0);
    }
    return make_reply(wire->story, head, "", 0);
}

api_reply wire_reply_body(api_wire *wire, api_reply head)
{
    if (head.status < 200 || head.status == 204) return head;
    const size_t length = strtoull(header(head, "Content-Length"), NULL, 10);
    char *data = scratch(length);
    if (!receive_all(wire, data, length)) give_up("the reply's body stops short");
    return make_reply(wire->story, head.head, data, length);
}

api_reply wire_reply(api_wire *wire)
{
    return wire_reply_body(wire, wire_reply_head(wire));
}

static api_wire *send_more(api_wire *wire, size_t length)
{
    if (!wire_send(wire, length)) give_up("the connection broke while the body was sent");
    return wire;
}

api_reply wire_finish(api_wire *wire)
{
    return wire_reply(send_more(wire, SIZE_MAX));
}

api_wire *wire_unanswered(const char *method, api_request request)
{
    return send_more(wire_begin(wire_open(), method, request), SIZE_MAX);
}

api_wire *wire_stalled(const char *method, api_request request)
{
    add_header(&request, "Expect: 100-continue");
    api_wire *wire = wire_begin(wire_open(), method, request);
    assert_status(wire_reply(wire), 100);
    return send_more(wire, request.body.length / 2);
}
