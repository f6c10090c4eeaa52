#include "server/http/claims.h"

#include <inttypes.h>
#include <stdio.h>

const char *nd_request_owner(const nd_request *request)
{
    const char *id = nd_request_header(request, "X-Numd-Owner");
    return id ? id : "";
}

void nd_request_follow_gates(const nd_request *request)
{
    nd_gates *gates = &request->client->gates;
    if (gates->held) nd_gates_await(gates, nd_request_owner(request), nd_request_waiter(request));
}

static void print_identity(nd_text *json, const nd_identity *identity)
{
    nd_text_member(json, "host", identity->host);
    nd_text_item(json, "\"process\": %" PRId64, identity->process);
}

void nd_print_owner(nd_text *json, const nd_claim *claim)
{
    nd_text_item(json, claim ? "\"owner\": {" : "\"owner\": null");
    if (!claim) return;
    print_identity(json, &claim->owner);
    nd_text_item(json, "\"silent\": %s}", claim->silent ? "true" : "false");
}

static nd_status naming_rival(nd_request *request, nd_status st, const nd_claim *rival)
{
    if (st.code == ND_IN_USE) print_identity(&request->reply.error_members, &rival->owner);
    return st;
}

nd_status nd_request_check_claims(nd_request *request, const nd_key *key)
{
    nd_claim rival;
    const nd_status st =
        nd_claims_check(&request->client->owners, key, nd_request_owner(request), &rival);
    return naming_rival(request, st, &rival);
}

nd_status nd_request_evict(nd_request *request, const nd_key *key)
{
    nd_owners *owners = &request->client->owners;
    const char *id = nd_request_owner(request);
    nd_claim rival;
    nd_claims_await(owners, key, id);
    nd_request_take_turn(request);
    return naming_rival(request, nd_claims_evict(owners, key, id, &rival), &rival);
}

nd_status nd_request_claim(nd_request *request, const nd_key *key, bool temporary)
{
    nd_owners *owners = &request->client->owners;
    const char *id = nd_request_owner(request), *since = nd_uri_get(&request->uri, "since");
    nd_claim claim = {*key, .temporary = temporary,
                      .instance = request->service->registry->instance};
    if (!*id)
        return nd_fail(ND_BAD_REQUEST, "a claim needs X-Numd-Owner, with an id that has been "
                                       "registered by PUT /v1/owners/ID");
    ND_TRY(nd_check_label(id, "owner"));
    if (since) {
        nd_request_take_turn(request);
        return nd_claim_carry_on(owners, key, id, since, &claim.instance);
    }
    snprintf(claim.owner.id, sizeof claim.owner.id, "%s", id);
    ND_TRY(nd_request_evict(request, key));
    return nd_claim_make(owners, &claim);
}
