#include "server/http/work.h"

#include "server/engine/small.h"
#include "server/http/headers.h"

/* More than any kind of work takes, without what it charges for itself. */
#define JOB_RECORD_BYTES (8 * ND_KIB)

nd_status nd_answer_work(const nd_work *work, nd_reply *reply)
{
    nd_reply_header(reply, "Server-Timing", "queue;dur=%.3f, device;dur=%.3f",
                    1e3 * (work->started_at - work->queued_at),
                    1e3 * (work->finished_at - work->started_at));
    if (work->on_host) nd_reply_header(reply, "X-Numd-Computed-On", "host");
    const nd_http_work *http_work = (const nd_http_work *)work;
    if (!work->outcome.code) return http_work->answer(http_work, reply);
    if (http_work->explain) http_work->explain(http_work, reply);
    return work->outcome;
}

nd_matrix_packing nd_work_packing(const nd_http_work *work, const nd_call *call, int output)
{
    return work->packs ? nd_call_packing(call, output) : ND_UNPACKED;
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

nd_status nd_answer_pending(const char *id, nd_reply *reply)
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
    work->packs = nd_header_lists(nd_request_header(request, "Prefer"), "triangles");
    nd_heap *heap = &request->client->heap;
    work->work.charge.account = work->is_job ? &heap->records : &heap->host;
    work->max_json = nd_request_limits(request)->max_json;
    /* Only to refuse an impossible Accept early: the body has a say in the format too. */
    return nd_request_accept(request, ND_FORMAT_NONE, &work->format);
}

/* A job keeps its place among the client's others, and preconditions are checked in a turn. */
static bool skips_queue(const nd_http_work *work)
{
    return work->work.on_host && !work->is_job && !nd_preconditions_given(&work->preconditions);
}

nd_status nd_dispatch(nd_request *request, nd_format natural)
{
    ND_TRY(nd_request_accept(request, natural, &request->work->format));
    nd_work *work = &request->work->work;
    nd_body_close(&request->body);
    if (skips_queue(request->work)) {
        nd_place_leave(&request->place);
        nd_work_run_unqueued(&request->client->pipeline, work);
        return nd_answer_work(work, &request->reply);
    }
    if (!request->work->is_job) {
        /* A caller that stores results only to download them has no use for them once it has left.
         */
        work->dispensable |=
            work->store_count &&
            nd_header_lists(nd_request_header(request, "Prefer"), "cancel-on-disconnect");
        nd_work_run(&request->client->pipeline, work, &request->place, nd_request_waiter(request));
        if (work->deferred) wait_aside(request);
        return nd_answer_work(work, &request->reply);
    }

    const nd_preconditions *kept = &request->work->preconditions;
    ND_TRY(nd_registry_seat(request->client));
    ND_TRY(nd_charge_add(&work->charge,
                         JOB_RECORD_BYTES + kept->match.capacity + kept->none_match.capacity));
    nd_id id;
    request->work = NULL;
    ND_TRY(nd_jobs_submit(&request->client->jobs, &request->place, work, &id));
    nd_reply_header(&request->reply, "Preference-Applied", "respond-async");
    return nd_answer_pending(id.text, &request->reply);
}

nd_status nd_dispatch_program(nd_request *request, nd_program *program, nd_format natural)
{
    program->results_pass = !request->work->is_job;
    if (program->results_pass) program->room = nd_staged_room(&request->body.staged, request->area);
    ND_TRY(nd_program_prepare(program));
    ND_TRY(nd_program_choose_device(program, nd_request_limits(request)));
    return nd_dispatch(request, natural);
}

static nd_status check_preconditions(const nd_http_work *work, const char *subject)
{
    const nd_preconditions *preconditions = &work->preconditions;
    nd_pipeline_drain(&work->client->pipeline);
    if (preconditions->subject != ND_ABOUT_STORED)
        return nd_preconditions_check(preconditions, work->client, subject, NULL);
    for (size_t i = 0; i < work->work.store_count; i++)
        ND_TRY(nd_preconditions_check(preconditions, work->client, work->work.stores[i], NULL));
    return work->work.store_count ? nd_ok() : nd_preconditions_refuse(preconditions);
}

nd_status nd_submit_conditionally(nd_http_work *work, nd_program *program)
{
    if (nd_preconditions_given(&work->preconditions))
        ND_TRY(check_preconditions(work, program->calls->subject));
    return nd_submit(program);
}
