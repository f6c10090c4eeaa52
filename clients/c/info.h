/* The facts in a reply, flattened to text so that new ones need no new library. */
#pragma once

#include "clients/c/request.h"

/* Sends request, and visits each fact of its JSON reply. */
numd_status nd_request_facts(numd_client *client, nd_request request, numd_fact_visitor visit,
                             void *context);
