/* What the routes of optimizers and of runs share: who is asking, and claiming a name for them. */
#pragma once

#include "server/http/request.h"

/* Gives the id in X-Numd-Owner, or "" if there is none. */
const char *nd_request_owner(const nd_request *request);

/* Fails with in_use if key belongs to others. Takes no turn, and does not wait. */
nd_status nd_request_check_claims(nd_request *request, const nd_key *key);

/* These two are for a route that is unqueued, and leave it with its client's turn. */

/* Fails with in_use if key has another live owner, and otherwise takes it from any other owner. */
nd_status nd_request_evict(nd_request *request, const nd_key *key);
/* Claims key for the caller, or with ?since= carries on the claim that it has. */
nd_status nd_request_claim(nd_request *request, const nd_key *key, bool temporary);

/* Adds the member "owner" to an open object. claim is NULL if there is none. */
void nd_print_owner(nd_text *json, const nd_claim *claim);

/* A process's requests take effect in its order, so this waits for the steps that its gates hold.
 */
void nd_request_follow_gates(const nd_request *request);
