/* /v1/jobs and /v1/sync, and the choice between waiting for work and making it a job. */
#include <math.h>

#include "server/http/headers.h"
#include "server/http/routes/table.h"

/* A caller that has left goes unnoticed during a wait, so a longer one ends here, with 202. */
#define LONGEST_WAIT 3600.0

/* More than any kind of work takes, without what it charges for itself. */
#define JOB_RECORD_BYTES (8 * ND_KIB)

static const nd_argument wait_argument = {"wait", ND_ARGUMENT_REAL, .max = INFINITY};

static nd_status answer_work(const nd_work *work, nd_reply *reply)
{
    nd_reply_header(reply, "Server-Timing", "queue;dur=%.3f, device;dur=%.3f",
                    1e3 * (work->started_at - work->queued_at),
                    1e3 * (work->finished_at - work->started_at));
    const nd_http_work *http_work = (const nd_http_work *)work;
    if (!work->outcome.code) return http_work->answer(http_work, reply);
    if (http_work->explain) http_work->explain(http_work, reply);
    return work->outcome;
}

/* Without the turn, and not counted among the client's requests: either could keep out the very
 * request that it waits for. */
static void wait_aside(nd_request *request)
{
    nd_client *client = request->client;
    client->requests--;
    nd_place_leave(&request->place);
    nd_jobs_await(&client->jobs, &request->work->work);
    client->requests++;
}

static nd_status answer_pending(const char *id, nd_reply *reply)
{
    reply->status = MHD_HTTP_ACCEPTED;
    nd_reply_header(reply, MHD_HTTP_HEADER_LOCATION, "/v1/jobs/%s", id);
    nd_text_print(&reply->json, "{\"job\": \"%s\"}", id);
    return nd_ok();
}

nd_status nd_begin_work(nd_request *request, nd_http_work *work)
{
    request->work = work;
    work->client = request->client;
    work->preconditions = request->preconditions;
    request->preconditions = (nd_preconditions){0};
    work->is_job = nd_header_lists(nd_request_header(request, "Prefer"), "respond-async");
    nd_heap *heap = &request->client->heap;
    work->work.charge.account = work->is_job ? &heap->records : &heap->host;
    work->max_json = nd_request_limits(request)->max_json;
    /* Only to refuse an impossible Accept early: the body has a say in the format too. */
    return nd_request_accept(request, ND_FORMAT_NONE, &work->format);
}

nd_status nd_dispatch(nd_request *request, nd_format natural)
{
    ND_TRY(nd_request_accept(request, natural, &request->work->format));
    nd_work *work = &request->work->work;
    nd_body_close(&request->body);
    if (!request->work->is_job) {
        nd_work_run(&request->client->jobs, work, &request->place, nd_request_waiter(request));
        if (work->deferred) wait_aside(request);
        return answer_work(work, &request->reply);
    }

    const nd_preconditions *kept = &request->work->preconditions;
    ND_TRY(nd_registry_seat(request->client));
    ND_TRY(nd_charge_add(&work->charge,
                         JOB_RECORD_BYTES + kept->match.capacity + kept->none_match.capacity));
    nd_id id;
    request->work = NULL;
    ND_TRY(nd_jobs_submit(&request->client->jobs, &request->place, work, &id));
    nd_reply_header(&request->reply, "Preference-Applied", "respond-async");
    return answer_pending(id.text, &request->reply);
}

static nd_status get_job(nd_request *request)
{
    nd_scalar wait;
    ND_TRY(nd_request_scalar(request, &wait_argument, &wait));

    nd_job *job;
    ND_TRY(
        nd_jobs_fetch(&request->client->jobs, request->name, fmin(wait.real, LONGEST_WAIT), &job));
    if (!job) return answer_pending(request->name, &request->reply);
    const nd_status st = answer_work(nd_job_work(job), &request->reply);
    nd_job_drop(job);
    return st;
}

static nd_status delete_job(nd_request *request)
{
    request->reply.status = MHD_HTTP_NO_CONTENT;
    return nd_jobs_delete(&request->client->jobs, request->name);
}

static void list_failure(void *context, const char *id)
{
    nd_text *json = context;
    const bool first = json->length == 0 || json->data[json->length - 1] == '[';
    nd_text_print(json, "%s\"%s\"", first ? "" : ", ", id);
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
    {"GET", "/v1/jobs/*", get_job, ND_KEYS("wait"), ND_UNQUEUED},
    {"DELETE", "/v1/jobs/*", delete_job, ND_NO_KEYS, ND_UNQUEUED, .subject = ND_ABOUT_JOB},
    {"POST", "/v1/sync", synchronize, ND_NO_KEYS},
    {0},
};
