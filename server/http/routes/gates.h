/* For the route whose work a gate can hold. */
#pragma once

#include "server/http/work.h"

extern const nd_argument nd_gate_argument;

/* In place of nd_dispatch: gives the work to the caller's gate for the optimizer, under that
 * number, and answers 202. rehearse comes first, in a turn, to refuse at once whatever can be
 * foreseen. */
nd_status nd_dispatch_gated(nd_request *request, uint32_t number,
                            nd_status (*rehearse)(nd_http_work *work));
