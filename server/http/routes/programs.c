/* /v1/programs: from a request to a program, and from its results to a reply. */
#include <stdlib.h>
#include <string.h>

#include "server/engine/script.h"
#include "server/http/route.h"
#include "server/http/work.h"
#include "server/ops/table.h"

typedef struct {
    nd_http_work base;
    nd_script script;
} program_work;

static const nd_tensor *tensor_of(const nd_returned *value)
{
    return &value->source.call->outputs[value->source.output];
}

/* ---- In the client's turn ---- */

static nd_status perform(nd_work *base)
{
    program_work *work = (program_work *)base;
    nd_script *script = &work->script;
    ND_TRY(nd_submit_conditionally(&work->base, &script->program));
    uint64_t planned = 0;
    for (size_t i = 0; i < script->returned_count && base->store_count; i++)
        ND_TRY(nd_reply_validate(work->base.format, &tensor_of(&script->returned[i])->spec,
                                 work->base.max_json, &planned));
    return nd_ok();
}

static nd_status retire(nd_work *base, nd_status outcome)
{
    nd_script *script = &((program_work *)base)->script;
    nd_program *program = &script->program;
    outcome = nd_retire(program, outcome);
    nd_script_locate(script, program->current, &outcome);
    for (nd_call *call = program->calls; call < program->calls + program->count; call++)
        for (int i = 0; call->op->outputs[i].name; i++)
            if (outcome.code || !call->returned[i]) nd_call_drop_output(call, i);
    return outcome;
}

static void destroy(nd_work *base)
{
    program_work *work = (program_work *)base;
    nd_script_close(&work->script);
    nd_preconditions_free(&work->base.preconditions);
    free(work);
}

/* ---- The reply ---- */

static nd_status encode_json(const program_work *work, nd_reply *reply)
{
    nd_encoder *encoder;
    ND_TRY(nd_reply_content(reply, work->base.client, ND_FORMAT_JSON, &encoder));
    nd_encoder_print(encoder, "{");
    for (size_t i = 0; i < work->script.returned_count; i++) {
        const nd_returned *value = &work->script.returned[i];
        if (i) nd_encoder_print(encoder, ", ");
        ND_TRY(nd_reply_member(reply, value->name, tensor_of(value)));
    }
    nd_encoder_print(encoder, "}\n");
    return nd_ok();
}

static nd_status answer(const nd_http_work *base, nd_reply *reply)
{
    const nd_script *script = &((const program_work *)base)->script;
    reply->took_effect = base->work.store_count > 0;
    if (base->format == ND_FORMAT_JSON) return encode_json((const program_work *)base, reply);
    if (nd_format_holds_one(base->format))
        return nd_reply_tensor(reply, base->client, base->format, NULL,
                               tensor_of(script->returned));

    nd_operands sent = {0};
    nd_status st = nd_ok();
    for (size_t i = 0; i < script->returned_count && !st.code; i++) {
        const nd_returned *value = &script->returned[i];
        st = nd_operands_hold_packed(
            &sent, value->name, tensor_of(value),
            nd_work_packing(base, value->source.call, value->source.output));
    }
    if (!st.code) st = nd_reply_safetensors(reply, base->client, &sent, NULL);
    nd_operands_free(&sent);
    return st;
}

/* ---- The request ---- */

enum { INPUTS, CALLS, RETURN, STORE, TTL, KEY_COUNT };

static const struct {
    const char *name, *form;
    cJSON_bool (*has_form)(const cJSON *node);
} keys[KEY_COUNT] = {
    {"inputs", "an object that names tensors, like {\"a\": [[4]]}", cJSON_IsObject},
    {"calls", "a list of calls, like [{\"op\": \"cholesky\", \"a\": \"a\", \"as\": \"l\"}]",
     cJSON_IsArray},
    {"return", "a list of names, like [\"l\", \"l.info\"]", cJSON_IsArray},
    {"store", "an object that maps values to buffer names, like {\"l\": \"L\"}", cJSON_IsObject},
    {"ttl", "a number of seconds", cJSON_IsNumber},
};

static nd_status refuse_form(int key)
{
    return nd_fail(ND_BAD_ARGUMENT, "%s must be %s", keys[key].name, keys[key].form);
}

/* A member that is null or an empty list stays NULL. */
static nd_status sort_member(const cJSON *member, const cJSON *members[KEY_COUNT])
{
    nd_nearest nearest = {.wanted = member->string};
    for (int key = 0; key < KEY_COUNT; key++) {
        nd_nearest_offer(&nearest, keys[key].name);
        if (strcmp(member->string, keys[key].name)) continue;
        if (cJSON_IsNull(member) || !nd_json_reals(member, NULL, 0, &(size_t){0}).code)
            return nd_ok();
        members[key] = member;
        return keys[key].has_form(member) ? nd_ok() : refuse_form(key);
    }
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key");
}

static const cJSON *first_of(const cJSON *container)
{
    return container ? container->child : NULL;
}

static nd_status take_inputs(nd_body *body, const cJSON *inputs, nd_script *script)
{
    script->inputs = body->tensors;
    body->tensors = (nd_operands){0};
    for (const cJSON *input = first_of(inputs); input; input = input->next) {
        nd_operand *operand;
        ND_TRY(nd_operands_add(&script->inputs, input->string, &operand));
        nd_status st = nd_body_take_json(body, input, true, operand);
        nd_status_locate(&st, "inputs: %.60s", input->string);
        ND_TRY(st);
    }
    return nd_ok();
}

static nd_status read_member(nd_body *body, const cJSON *member, nd_script *script, nd_call *call)
{
    const char *key = member->string;
    if (!strcmp(key, "store") || !strcmp(key, "ttl"))
        return nd_fail(ND_BAD_REQUEST, "%s belongs to the whole program, beside calls", key);
    const int input = nd_call_find_input(call, key);
    if (input < 0)
        return strcmp(key, "op") && strcmp(key, "as") ? nd_call_set_json(call, member) : nd_ok();
    if (cJSON_IsNull(member)) return nd_ok();
    nd_status st =
        cJSON_IsString(member)
            ? nd_script_link(script, input, member->valuestring)
            : nd_body_take_json(body, member, call->op->inputs[input].adapts, &call->inputs[input]);
    nd_status_locate(&st, "%s", key);
    return st;
}

static nd_status fill_call(nd_body *body, const cJSON *json, nd_script *script, nd_call *call)
{
    for (const cJSON *member = json->child; member; member = member->next)
        ND_TRY(read_member(body, member, script, call));
    for (int i = 0; call->op->inputs[i].name; i++)
        if (!nd_call_has_input(call, i) && !call->op->inputs[i].optional)
            return nd_fail(ND_BAD_ARGUMENT, "the input %s is missing", call->op->inputs[i].name);
    ND_TRY(nd_call_check(call));
    const cJSON *name = cJSON_GetObjectItemCaseSensitive(json, "as");
    if (!name || cJSON_IsNull(name)) return nd_ok();
    if (!cJSON_IsString(name)) return nd_fail(ND_BAD_ARGUMENT, "as must be a string");
    return nd_script_name_call(script, name->valuestring);
}

static nd_status read_call(nd_body *body, const cJSON *json, nd_script *script)
{
    const size_t index = script->program.count;
    const char *name = cJSON_IsObject(json)
                           ? cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(json, "op"))
                           : NULL;
    const nd_op *op = NULL;
    nd_status st = name ? nd_op_find(name, &op)
                        : nd_fail(ND_BAD_ARGUMENT, "a call is an object whose op names an op");
    if (st.code) {
        nd_status_locate(&st, "call %zu", index);
        nd_status_add_detail(&st, "call", (int64_t)index);
        return st;
    }
    st = fill_call(body, json, script, nd_script_add_call(script, op));
    nd_script_locate(script, index, &st);
    return st;
}

/* key is RETURN or STORE. */
static nd_status read_results(const cJSON *results, int key, nd_script *script)
{
    for (const cJSON *item = first_of(results); item; item = item->next) {
        if (!cJSON_IsString(item)) return refuse_form(key);
        nd_status st = key == STORE ? nd_script_store(script, item->string, item->valuestring)
                                    : nd_script_return(script, item->valuestring);
        nd_status_locate(&st, "%s", keys[key].name);
        ND_TRY(st);
    }
    return nd_ok();
}

static nd_status read_program(nd_body *body, const cJSON *root, nd_script *script)
{
    const cJSON *members[KEY_COUNT] = {0};
    nd_scalar ttl = {0};
    if (!cJSON_IsObject(root))
        return nd_fail(ND_BAD_REQUEST, "a program is a JSON object with calls, or a safetensors "
                                       "file that has one under the metadata key \"numd\"");
    for (const cJSON *member = root->child; member; member = member->next)
        ND_TRY(sort_member(member, members));
    const int calls = cJSON_GetArraySize(members[CALLS]),
              stores = cJSON_GetArraySize(members[STORE]);
    const int results = cJSON_GetArraySize(members[RETURN]) + stores;
    if (calls == 0) return refuse_form(CALLS);
    if (calls > ND_MAX_CALLS)
        return nd_fail(ND_TOO_LARGE, "a program may have %d calls, and this one has %d",
                       ND_MAX_CALLS, calls);
    if (members[TTL]) ND_TRY(nd_argument_from_json(&nd_ttl_argument, members[TTL], &ttl));
    if (ttl.given && stores == 0)
        return nd_fail(ND_BAD_ARGUMENT, "ttl is for stored values, and this program stores none");
    script->program.ttl = ttl.real;

    ND_TRY(take_inputs(body, members[INPUTS], script));
    ND_TRY(nd_script_begin(script, calls, results));
    for (const cJSON *call = first_of(members[CALLS]); call; call = call->next)
        ND_TRY(read_call(body, call, script));
    if (results == 0) return nd_fail(ND_BAD_ARGUMENT, "a program needs return, store or both");
    ND_TRY(read_results(members[RETURN], RETURN, script));
    return read_results(members[STORE], STORE, script);
}

static nd_status run_program(nd_request *request)
{
    program_work *work = (program_work *)request->work;
    nd_script *script = &work->script;
    nd_body *body = &request->body;
    const char *text =
        cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(body->metadata, "numd"));
    nd_json metadata = {0};
    nd_status st = text ? nd_parse_json_text(text, &body->host, &metadata) : nd_ok();
    nd_status_locate(&st, "the metadata \"numd\"");
    if (!st.code) st = read_program(body, text ? metadata.root : body->json.root, script);
    nd_script_end(script);
    nd_json_free(&metadata);
    ND_TRY(st);

    if (nd_format_holds_one(work->base.format) && script->returned_count != 1)
        return nd_fail(ND_NOT_ACCEPTABLE,
                       ".npy and raw bytes hold one tensor, and this program "
                       "returns %zu; ask for JSON or safetensors",
                       script->returned_count);
    return nd_dispatch_program(request, &script->program, body->format);
}

static nd_status begin_program(nd_request *request)
{
    program_work *work = calloc(1, sizeof *work);
    if (!work) return nd_no_host_memory();
    work->base = (nd_http_work){{perform, destroy, retire}, answer};
    work->script.program = (nd_program){request->client, &work->base.work};
    ND_TRY(nd_begin_work(request, &work->base));
    request->may_be_host_call = true;
    return nd_request_expect_tensors(request, work->base.is_job ? ND_RESIDENT : ND_PINNED);
}

const nd_route nd_program_routes[] = {
    {"POST", "/v1/programs", run_program, begin_program, ND_NO_KEYS, ND_QUEUED,
     .subject = ND_ABOUT_STORED},
    {0},
};
