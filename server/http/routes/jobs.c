/* /v1/jobs and /v1/sync. */
#include <math.h>

#include "server/http/route.h"
#include "server/http/work.h"

/* A caller that has left goes unnoticed during a wait, so a longer one ends here, with 202. */
#define LONGEST_WAIT 3600.0

static const nd_argument wait_argument = {"wait", ND_ARGUMENT_REAL, .max = INFINITY,
                                          .doc = "Seconds."};
static const nd_argument cancel_argument = {
    "cancel", ND_ARGUMENT_BOOL, .doc = "Cancels the job even if it would store something."};

static nd_status get_job(nd_request *request)
{
    nd_scalar wait;
    ND_TRY(nd_request_scalar(request, &wait_argument, &wait));

    nd_job *job;
    ND_TRY(
        nd_jobs_fetch(&request->client->jobs, request->name, fmin(wait.real, LONGEST_WAIT), &job));
    if (!job) return nd_answer_pending(request->name, &request->reply);
    const nd_status st = nd_answer_work(nd_job_work(job), &request->reply);
    nd_job_drop(job);
    return st;
}

static nd_status delete_job(nd_request *request)
{
    nd_scalar cancel;
    bool cancelled;
    ND_TRY(nd_request_scalar(request, &cancel_argument, &cancel));
    ND_TRY(nd_jobs_delete(&request->client->jobs, request->name, cancel.flag, &cancelled));
    request->reply.status = MHD_HTTP_NO_CONTENT;
    if (cancel.flag)
        nd_reply_header(&request->reply, "X-Numd-Cancelled", "%s", cancelled ? "true" : "false");
    return nd_ok();
}

static void list_failure(void *context, const char *id)
{
    nd_text_item(context, "\"%s\"", id);
}

/* Having the turn is all the waiting that it takes. */
static nd_status synchronize(nd_request *request)
{
    nd_text *json = &request->reply.json;
    nd_text_print(json, "{\"failed\": [");
    nd_jobs_each_failure(&request->client->jobs, list_failure, json);
    nd_text_print(json, "]}");
    return nd_ok();
}

const nd_route nd_job_routes[] = {
    {"GET", "/v1/jobs/*", get_job, ND_ARGUMENTS(&wait_argument), .ordering = ND_UNQUEUED},
    {"DELETE", "/v1/jobs/*", delete_job, ND_ARGUMENTS(&cancel_argument), .ordering = ND_UNQUEUED,
     .subject = ND_ABOUT_JOB},
    {"POST", "/v1/sync", synchronize, ND_NO_KEYS},
    {0},
};
