/* Taking, exporting and restoring a run's checkpoints. Each route takes the client's turn by
 * itself, and only for the part of its work that needs it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "server/http/claims.h"
#include "server/http/route.h"
#include "server/http/routes/runs.h"
#include "server/runs/contents.h"

#define MOST_STEPS 9007199254740992.0 /* 2^53, which any reader of JSON holds exactly */
/* Each of a run's tensors has an entry in a request, and so may a run of as many as a client can.
 */
#define HEADER_BYTES_PER_BUFFER (2 * ND_KIB)

static const nd_argument new_step_argument = {"step", ND_ARGUMENT_INTEGER, .max = MOST_STEPS,
                                              .doc = "how many iterations the run has finished",
                                              .absence = ND_REQUIRED};
static const nd_argument after_argument = {
    "after",
    ND_ARGUMENT_INTEGER,
    .min = -1,
    .max = MOST_STEPS,
    .doc = "the step that the run has gone on from, by default step - 1; later checkpoints go",
    .absence = ND_INFERRED};
static const nd_argument keep_argument = {
    "keep",
    ND_ARGUMENT_INTEGER,
    {.integer = -1},
    .max = MOST_STEPS,
    .doc = "a step that stays on the disk until another is named",
    .absence = ND_INFERRED};
static const nd_argument disk_argument = {
    "disk", ND_ARGUMENT_BOOL,
    .doc = "whether it goes to the disk at once; by default --snapshot-interval decides",
    .absence = ND_INFERRED};
static const nd_argument wait_argument = {"wait", ND_ARGUMENT_BOOL,
                                          .doc = "replies only once everything has been copied"};
static const nd_argument step_argument = {"step",
                                          ND_ARGUMENT_INTEGER,
                                          {.integer = ND_NEWEST},
                                          .max = MOST_STEPS,
                                          .doc = "which checkpoint; by default the newest",
                                          .absence = ND_INFERRED};
static const nd_argument view_argument = {
    "view", ND_ARGUMENT_CHOICE, .choices = (const char *const[]){"info", NULL},
    .doc = "gives the metadata and the tensors' specs, as JSON", .absence = ND_INFERRED};

/* ---- Taking ---- */

/* What is sent has no use for the device, and passes through it only if the host has no room. */
static nd_status begin_take(nd_request *request)
{
    nd_account *host = &request->client->heap.host;
    const bool fits =
        request->length == ND_UNKNOWN_LENGTH || request->length <= nd_account_room(host) / 2;
    const bool has_choice = request->length <= nd_account_room(&request->client->heap.account);
    request->extra_structure = nd_request_limits(request)->max_buffers * HEADER_BYTES_PER_BUFFER;
    return nd_request_expect_tensors(request, fits || !has_choice ? ND_HOST : ND_RESIDENT);
}

static nd_status read_taking(const nd_request *request, nd_taking *out)
{
    nd_scalar step, after, keep, disk, wait;
    const char *tag = nd_uri_get(&request->uri, "tag");
    ND_TRY(nd_request_scalar(request, &new_step_argument, &step));
    ND_TRY(nd_request_scalar(request, &after_argument, &after));
    ND_TRY(nd_request_scalar(request, &keep_argument, &keep));
    ND_TRY(nd_request_scalar(request, &disk_argument, &disk));
    ND_TRY(nd_request_scalar(request, &wait_argument, &wait));
    if (!step.given) return nd_fail(ND_BAD_ARGUMENT, "a checkpoint needs its step");
    *out = (nd_taking){.step = step.integer,
                       .after = ND_MIN(after.given ? after.integer : INT64_MAX, step.integer - 1),
                       .keep = keep.integer,
                       .tag = tag ? tag : "0",
                       .disk = !disk.given ? ND_IF_DUE
                               : disk.flag ? ND_TO_DISK
                                           : ND_NOT_TO_DISK,
                       .wait = wait.flag};
    return nd_check_tag(out->tag);
}

static nd_status check_owner(nd_request *request, const nd_key *key)
{
    if (nd_claim_is_held(&request->client->owners, key, nd_request_owner(request))) return nd_ok();
    ND_TRY(nd_request_check_claims(request, key));
    return nd_fail(ND_CHANGED,
                   "only the owner of the run \"%s\" may take a checkpoint, and the caller has no "
                   "claim on it, or has lost it",
                   key->name);
}

static nd_status take(nd_request *request)
{
    const nd_body *body = &request->body;
    nd_key key;
    nd_taking taking;
    nd_run *run;
    nd_capture *contents = NULL;
    ND_TRY(nd_request_run_key(request, &key));
    ND_TRY(read_taking(request, &taking));
    if (body->format != ND_FORMAT_SAFETENSORS)
        return nd_fail(ND_BAD_REQUEST, "a checkpoint is sent as a safetensors file");
    ND_TRY(check_owner(request, &key));

    ND_TRY(nd_runs_begin_taking(request->service->runs, request->client, &key, &run));
    nd_request_take_turn(request);
    nd_status st = check_owner(request, &key);
    if (!st.code)
        st = nd_checkpoint_gather(request->client, taking.step, &body->tensors, body->metadata,
                                  &contents);
    nd_place_leave(&request->place);
    if (st.code) {
        nd_capture_drop(contents);
        nd_run_abandon_taking(run);
        return st;
    }
    ND_TRY(nd_run_take(run, contents, &taking));
    request->reply.took_effect = true;
    return nd_answer_run(request, &key, false);
}

/* ---- Reading ---- */

static nd_status open_checkpoint(nd_request *request, nd_key *key, int64_t *step, nd_capture **out)
{
    nd_scalar wanted;
    ND_TRY(nd_request_run_key(request, key));
    ND_TRY(nd_request_scalar(request, &step_argument, &wanted));
    *step = wanted.integer;
    return nd_runs_read(request->service->runs, request->client, key, step, out);
}

static void print_info(nd_text *json, const nd_capture *contents, int64_t step)
{
    nd_text_print(json, "{\"step\": %" PRId64 ", \"metadata\": {", step);
    /* The first key is the checksum, which is only the file's. */
    for (const char *key = nd_capture_next_key(contents, NULL);
         (key = nd_capture_next_key(contents, key));) {
        nd_text_string(json, key);
        nd_text_print(json, ": ");
        nd_text_string(json, nd_capture_value_at(key));
    }
    nd_text_print(json, "}, \"tensors\": {");
    for (size_t i = 0; i < contents->count; i++) {
        nd_text_string(json, contents->by_name[i]->name);
        nd_text_print(json, ": {");
        nd_print_spec(json, &contents->by_name[i]->spec);
        nd_text_print(json, "}");
    }
    nd_text_print(json, "}}");
}

/* A part's file says that it is torch's, since transformers refuses any other. */
static nd_status answer_export(nd_request *request, nd_capture *contents, bool has_rank)
{
    const char *part = nd_uri_get(&request->uri, "part");
    const char *const of_part[] = {"format", "pt", "step", nd_capture_value(contents, "step"),
                                   NULL};
    const char **all = nd_capture_list_metadata(contents);
    nd_selection selection = {0};
    nd_status st =
        all ? nd_checkpoint_select_part(contents, part, has_rank, &selection) : nd_no_host_memory();
    if (!st.code)
        st = nd_reply_capture(&request->reply, request->client, contents, selection.tensors,
                              selection.count, part ? of_part : all + 2);
    nd_selection_free(&selection);
    free(all);
    return st;
}

static nd_status export(nd_request *request)
{
    nd_scalar view;
    nd_format format = ND_FORMAT_SAFETENSORS;
    nd_key key;
    int64_t step;
    nd_capture *contents;
    ND_TRY(nd_request_scalar(request, &view_argument, &view));
    if (!view.given) ND_TRY(nd_request_accept(request, format, &format));
    if (format != ND_FORMAT_SAFETENSORS)
        return nd_fail(ND_NOT_ACCEPTABLE, "a checkpoint comes only as safetensors");
    ND_TRY(open_checkpoint(request, &key, &step, &contents));
    if (view.given) print_info(&request->reply.json, contents, step);
    const nd_status st =
        view.given ? nd_ok() : answer_export(request, contents, key.member != ND_ALONE);
    nd_capture_drop(contents);
    return st;
}

static nd_status begin_restore(nd_request *request)
{
    request->extra_structure = nd_request_limits(request)->max_buffers * HEADER_BYTES_PER_BUFFER;
    return nd_request_expect_tensors(request, ND_HOST);
}

static nd_status check_optimizers(nd_request *request, const cJSON *optimizers)
{
    for (const cJSON *part = optimizers ? optimizers->child : NULL; part; part = part->next) {
        const char *name = cJSON_GetStringValue(nd_json_member(part, "name"));
        const nd_key key = nd_optimizer_key(name ? name : "", ND_ALONE);
        ND_TRY(nd_request_check_claims(request, &key));
    }
    return nd_ok();
}

static nd_status restore(nd_request *request)
{
    const cJSON *targets = request->body.json.root;
    nd_key key;
    int64_t step;
    nd_capture *contents;
    nd_selection returned = {0};
    if (!targets)
        return nd_fail(ND_BAD_REQUEST, "this route takes JSON that says where the checkpoint goes");
    ND_TRY(open_checkpoint(request, &key, &step, &contents));
    nd_status st = nd_checkpoint_select(contents, nd_json_member(targets, "return"), &returned);
    nd_request_take_turn(request);
    if (!st.code) st = check_optimizers(request, nd_json_member(targets, "optimizers"));
    if (!st.code) st = nd_checkpoint_restore(request->client, contents, targets);
    if (!st.code)
        st = nd_reply_capture(&request->reply, request->client, contents, returned.tensors,
                              returned.count, NULL);
    nd_selection_free(&returned);
    nd_capture_drop(contents);
    return st;
}

const nd_route nd_checkpoint_routes[] = {
    {"POST", "/v1/runs/{name}/checkpoints", take, begin_take,
     ND_ARGUMENTS(&nd_rank_argument, &new_step_argument, &after_argument, &keep_argument,
                  &disk_argument, &wait_argument),
     ND_KEYS("tag"), ND_UNQUEUED},
    {"GET", "/v1/runs/{name}/checkpoint", export,
     ND_ARGUMENTS(&nd_rank_argument, &step_argument, &view_argument), ND_KEYS("part"), ND_UNQUEUED},
    {"POST", "/v1/runs/{name}/restore", restore, begin_restore,
     ND_ARGUMENTS(&nd_rank_argument, &step_argument), .ordering = ND_UNQUEUED},
    {0},
};
