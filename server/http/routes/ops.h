/* A call of an op as a request's work, whichever protocol asked for it. */
#pragma once

#include "server/http/route.h"
#include "server/http/work.h"

typedef struct nd_call_work {
    nd_http_work base;
    nd_call call;
    nd_program program; /* of that one call */
    /* Sets sent_as, once the outputs are there and before any is stored. It may refuse. */
    nd_status (*choose_outputs)(struct nd_call_work *work);
    nd_format sent_as[ND_MAX_OUTPUTS]; /* NONE for an output that the reply does not hold */
} nd_call_work;

/* In a route's begin. work starts a cleared allocation, which becomes the request's, and has its
 * answer and choose_outputs. */
nd_status nd_begin_call_work(nd_request *request, nd_call_work *work, const nd_op *op);
/* In the route's answer, once the call has its inputs: checks it, and then is nd_dispatch. */
nd_status nd_dispatch_call(nd_request *request, nd_format natural);

/* For a queued route that calls an op. Its begin uses the first, which reads the query and copies
 * subject, and then expects tensors. The second is its answer. */
nd_status nd_begin_call(nd_request *request, const nd_op *op, const char *subject);
nd_status nd_answer_call(nd_request *request);
