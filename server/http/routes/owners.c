/* /v1/owners, and the claims on optimizers' names. */
#include <inttypes.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "server/http/claims.h"
#include "server/http/route.h"

/* How soon a held request learns that it is no longer needed. */
#define HOLD_STEP_MILLISECONDS 50

static const nd_argument process_argument = {"process", ND_ARGUMENT_INTEGER, .max = UINT32_MAX,
                                             .doc = "the owner's process id, for others to see"};
static const nd_argument wait_argument = {
    "wait", ND_ARGUMENT_BOOL,
    .doc = "holds the request until the next such one, so that the daemon sees the owner die"};
static const nd_argument port_argument = {
    "port", ND_ARGUMENT_INTEGER, .max = UINT16_MAX,
    .doc = "the owner's own port of this connection, which shows whether there is a relay between"};
static const nd_argument exiting_argument = {
    "exiting", ND_ARGUMENT_BOOL, .doc = "says that the owner is about to hang up for good"};
static const nd_argument temporary_argument = {
    "temporary", ND_ARGUMENT_BOOL,
    .doc = "deletes the optimizer, and the buffers under torch/NAME/, when the claim ends"};
static const nd_argument member_argument = {"worker",
                                            ND_ARGUMENT_INTEGER,
                                            {.integer = ND_ALONE},
                                            .max = ND_MAX_MEMBER,
                                            .doc = "which worker of the optimizer the owner is"};

/* A proxy, a tunnel or a translating router connects from a port of its own. */
static bool is_relayed(int socket, int64_t owners_port)
{
    struct sockaddr_storage peer = {0};
    socklen_t size = sizeof peer;
    char port[NI_MAXSERV] = ""; /* A Unix socket has none. */
    getpeername(socket, (struct sockaddr *)&peer, &size);
    getnameinfo((struct sockaddr *)&peer, size, NULL, 0, port, sizeof port, NI_NUMERICSERV);
    return owners_port && owners_port != strtol(port, NULL, 10);
}

static nd_status read_identity(const nd_request *request, nd_identity *out)
{
    nd_scalar process, port, exiting;
    const char *host = nd_uri_get(&request->uri, "host");
    if (!host || !*host) host = "an unnamed host";
    ND_TRY(nd_check_label(request->name, "owner"));
    ND_TRY(nd_request_scalar(request, &process_argument, &process));
    ND_TRY(nd_request_scalar(request, &port_argument, &port));
    ND_TRY(nd_request_scalar(request, &exiting_argument, &exiting));
    if (strlen(host) >= sizeof out->host || nd_text_fault(host))
        return nd_fail(ND_BAD_ARGUMENT, "host must be printable UTF-8 of under %zu bytes",
                       sizeof out->host);
    *out = (nd_identity){.process = process.integer, .exiting = exiting.flag};
    out->relayed = is_relayed(nd_connection_socket(request->connection), port.integer);
    snprintf(out->id, sizeof out->id, "%s", request->name);
    snprintf(out->host, sizeof out->host, "%s", host);
    return nd_ok();
}

/* A process that dies closes its sockets, which shows in any namespace, unlike its process id. */
static nd_status hold(nd_request *request, uint64_t renewal)
{
    nd_owners *owners = &request->client->owners;
    nd_device *device = request->service->registry->memory.device;
    struct pollfd socket = {nd_connection_socket(request->connection), POLLRDHUP};
    while (nd_owner_relies_on(owners, request->name, renewal)) {
        const nd_status ready = nd_service_ready(request->service);
        if (poll(&socket, 1, ready.code ? 0 : HOLD_STEP_MILLISECONDS) > 0)
            nd_owner_hang_up(owners, request->name, renewal);
        if (!device->healthy(device))
            return nd_fail(ND_DEVICE_ERROR, "the GPU has faulted, and the daemon is ending");
        ND_TRY(ready);
    }
    return nd_ok();
}

static nd_status renew(nd_request *request)
{
    nd_identity identity;
    nd_scalar wait;
    uint64_t renewal = 0;
    ND_TRY(read_identity(request, &identity));
    ND_TRY(nd_request_scalar(request, &wait_argument, &wait));
    ND_TRY(nd_registry_seat(request->client));
    ND_TRY(nd_owner_renew(&request->client->owners, &identity, wait.flag ? &renewal : NULL));
    if (wait.flag) ND_TRY(hold(request, renewal));
    nd_text_print(&request->reply.json, "{\"timeout\": %" PRIu64 ", \"relayed\": %s}",
                  nd_request_limits(request)->owner_timeout, identity.relayed ? "true" : "false");
    return nd_ok();
}

static nd_status end_in_turn(nd_request *request)
{
    ND_TRY(nd_check_label(request->name, "owner"));
    nd_owner_end(&request->client->owners, request->name);
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

static nd_status read_key(const nd_request *request, nd_key *out)
{
    nd_scalar worker;
    ND_TRY(nd_check_label(request->name, "optimizer"));
    ND_TRY(nd_request_scalar(request, &member_argument, &worker));
    *out = nd_optimizer_key(request->name, (int)worker.integer);
    return nd_ok();
}

static nd_status claim(nd_request *request)
{
    nd_key key;
    nd_scalar temporary;
    ND_TRY(read_key(request, &key));
    ND_TRY(nd_request_scalar(request, &temporary_argument, &temporary));
    if (temporary.flag && key.member != ND_ALONE)
        return nd_fail(ND_BAD_ARGUMENT, "an optimizer with workers cannot be temporary");
    ND_TRY(nd_request_claim(request, &key, temporary.flag));
    nd_text_print(&request->reply.json, "{\"team\": %zu}",
                  nd_claims_count_team(&request->client->owners, &key));
    return nd_ok();
}

static nd_status release_in_turn(nd_request *request)
{
    nd_key key;
    ND_TRY(read_key(request, &key));
    nd_claim_end(&request->client->owners, &key, nd_request_owner(request));
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_ok();
}

const nd_route nd_owner_routes[] = {
    {"PUT", "/v1/owners/{name}", renew,
     ND_ARGUMENTS(&process_argument, &wait_argument, &port_argument, &exiting_argument),
     ND_KEYS("host"), ND_UNQUEUED},
    {"DELETE", "/v1/owners/{name}", end_in_turn, ND_NO_KEYS},
    {"PUT", "/v1/optimizers/{name}/owner", claim,
     ND_ARGUMENTS(&member_argument, &temporary_argument), ND_KEYS("since"), ND_UNQUEUED},
    {"DELETE", "/v1/optimizers/{name}/owner", release_in_turn, ND_ARGUMENTS(&member_argument)},
    {0},
};
