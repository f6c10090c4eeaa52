/* program FILE [NAME=VALUE...] */
#include <stdlib.h>

#include "clients/cli/commands.h"
#include "clients/cli/warnings.h"
#include "proto_json/json_print.h"

/* An operand. Until a file has been read for it, its tensor has no data. */
typedef struct {
    nd_pair pair;
    numd_tensor tensor;
    nd_labels labels;
    bool is_matrix;
    const nd_labels
        *order; /* of a right-hand side: the labels that its rows were put in order by */
} program_input;

typedef struct {
    const nd_invocation *run;
    nd_json json;
    const cJSON *calls;     /* the first, or NULL */
    nd_tensor_list tensors; /* those of a safetensors FILE */
    program_input *inputs;
    int input_count;
    numd_call *call;
} program;

nd_status nd_command_program_check(const nd_invocation *run)
{
    return nd_check_pairs(run, 1);
}

static const cJSON *member_of(const cJSON *object, const char *key)
{
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

/* "" unless the member is a string. The daemon says what is wrong with a malformed call. */
static const char *string_of(const cJSON *object, const char *key)
{
    const char *string = cJSON_GetStringValue(member_of(object, key));
    return string ? string : "";
}

static nd_status read_program(program *p)
{
    const nd_dtype dtype = p->run->options->dtype;
    nd_text text = {0};
    nd_status st = nd_file_read_program(p->run->operands[0], &text, &p->tensors);
    if (!st.code) st = nd_outcome(numd_program_new(p->run->client, text.data, &p->call));
    if (!st.code) st = nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &p->json);
    nd_text_free(&text);
    for (size_t i = 0; !st.code && dtype != ND_DTYPE_COUNT && i < p->tensors.count; i++)
        st = nd_tensor_cast(&p->tensors.items[i].tensor, dtype);
    const cJSON *calls = member_of(p->json.root, "calls");
    p->calls = calls ? calls->child : NULL;
    nd_status_locate(&st, "%s", p->run->operands[0]);
    return st;
}

/* A misspelt name would otherwise leave the program to run on its own input of the right name. */
static nd_status check_is_used(const program *p, const char *name)
{
    if (!strcmp(name, "ttl") || nd_stored_output(name)) return nd_ok();
    if (member_of(member_of(p->json.root, "inputs"), name) ||
        nd_tensor_list_find(&p->tensors, name))
        return nd_ok();
    for (const cJSON *call = p->calls; call; call = call->next)
        for (const cJSON *member = call->child; member; member = member->next)
            if (cJSON_IsString(member) && !strcmp(member->valuestring, name)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%.200s has no input \"%.100s\", and none of its calls takes one",
                   p->run->operands[0], name);
}

/* ---- Linear systems, whose files are read as call reads them ---- */

static program_input *find_input(const program *p, const char *name)
{
    for (int i = 0; i < p->input_count; i++)
        if (!strcmp(p->inputs[i].pair.key, name)) return &p->inputs[i];
    return NULL;
}

/* The input that a call's key names, if a file gives it; otherwise NULL. */
static program_input *file_input(const program *p, const cJSON *call, const char *key)
{
    program_input *input = key ? find_input(p, string_of(call, key)) : NULL;
    return input && nd_pair_is_file(&input->pair) ? input : NULL;
}

/* The call before end whose first output has that name, or NULL. end may be NULL. */
static const cJSON *maker_of(const program *p, const char *name, const cJSON *end)
{
    for (const cJSON *call = p->calls; *name && call != end; call = call->next)
        if (!strcmp(string_of(call, "as"), name)) return call;
    return NULL;
}

/* The file of a linear-algebra call's matrix, or of the one that this was computed from. */
static program_input *matrix_of(const program *p, const cJSON *call)
{
    const char *key;
    for (; call && (key = nd_matrix_key(string_of(call, "op")));
         call = maker_of(p, string_of(call, key), call)) {
        program_input *input = file_input(p, call, key);
        if (input) return input;
    }
    return NULL;
}

static bool is_beside_right_side(const program *p, const program_input *matrix)
{
    for (const cJSON *call = p->calls; call; call = call->next)
        if (file_input(p, call, "b") && matrix_of(p, call) == matrix) return true;
    return false;
}

static nd_status load_system(const program *p, const cJSON *call)
{
    static const program_input unknown;
    const char *key = nd_matrix_key(string_of(call, "op"));
    if (!key) return nd_ok();
    program_input *own = file_input(p, call, key), *b = file_input(p, call, "b");
    if (own && !own->tensor.data) {
        const nd_read_options reading =
            nd_matrix_reading(p->run, key, is_beside_right_side(p, own), &own->labels);
        ND_TRY(nd_load_input(p->run, own->pair.value, own->pair.key, reading, &own->tensor));
        own->is_matrix = true;
    }
    if (!b || b->is_matrix) return nd_ok();

    const program_input *matrix = matrix_of(p, call);
    if (!matrix) matrix = &unknown;
    if (!b->order) {
        b->order = &matrix->labels;
        return nd_load_right_side(p->run, b->pair.value, b->pair.key, &matrix->tensor, b->order,
                                  &b->tensor, &b->labels);
    }
    if (!b->labels.rows.count || nd_labels_equal(b->order, &matrix->labels)) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "%.200s goes with matrices whose labels differ, and its rows can be in only one "
                   "order; give it once for each, under two names",
                   b->pair.value);
}

/* The labels of the value of that name, if it is the solution for a file's right-hand side. */
static const nd_labels *labels_of(const program *p, const char *name)
{
    const cJSON *call = name ? maker_of(p, name, NULL) : NULL;
    for (; call && nd_matrix_key(string_of(call, "op"));
         call = maker_of(p, string_of(call, "b"), call)) {
        const program_input *b = file_input(p, call, "b");
        if (b) return b->order ? &b->labels : NULL;
    }
    return NULL;
}

/* ---- Warnings, as cholesky and solve give them ---- */

static bool factors(const cJSON *call)
{
    const char *key = nd_matrix_key(string_of(call, "op"));
    return key && !strcmp(key, "a");
}

/* These are the outputs in which a call tells of its rescues. */
enum { JITTER, INFO, REPORTS };

typedef struct {
    char text[512]; /* is empty if the call cannot have that to report */
} report_name;

static report_name name_report(const cJSON *call, int report)
{
    const bool is_possible = report == JITTER ? cJSON_GetNumberValue(member_of(call, "jitter")) > 0
                                              : cJSON_IsFalse(member_of(call, "check"));
    const char *as = string_of(call, "as");
    report_name name = {0};
    if (factors(call) && *as && is_possible)
        snprintf(name.text, sizeof name.text, "%s.%s", as, report == JITTER ? "jitter" : "info");
    return name;
}

static bool is_returned(const program *p, const char *name)
{
    const cJSON *names = member_of(p->json.root, "return");
    for (const cJSON *item = names ? names->child : NULL; item; item = item->next)
        if (cJSON_IsString(item) && !strcmp(item->valuestring, name)) return true;
    return false;
}

/* Whether more can be returned without hiding a fault in the program's "return" from the daemon. */
static bool can_return_more(const program *p, const cJSON **first)
{
    const cJSON *names = member_of(p->json.root, "return");
    if (nd_json_strings(cJSON_IsNull(names) ? NULL : names, "return", first).code) return false;
    bool stores = cJSON_GetArraySize(member_of(p->json.root, "store")) > 0;
    for (int i = 1; i < p->run->operand_count; i++)
        stores |= nd_stored_output(p->run->operands[i]) != NULL;
    return *first || stores;
}

/* Starts the call afresh if its program does not return all the reports. */
static nd_status ask_for_reports(program *p)
{
    const cJSON *own = NULL;
    if (!can_return_more(p, &own)) return nd_ok();
    nd_text text = {0};
    nd_text_print(&text, "{\"return\":[");
    for (; own; own = own->next)
        nd_json_print(&text, own);
    const size_t own_length = text.length;
    for (const cJSON *call = p->calls; call; call = call->next) {
        for (int report = 0; report < REPORTS; report++) {
            const report_name name = name_report(call, report);
            if (!*name.text || is_returned(p, name.text)) continue;
            nd_json_begin_value(&text, NULL);
            nd_text_quote(&text, name.text);
        }
    }
    nd_status st = nd_text_status(&text);
    if (!st.code && text.length > own_length) {
        nd_text_print(&text, "]");
        for (const cJSON *part = p->json.root->child; part; part = part->next)
            if (strcmp(part->string, "return")) nd_json_print(&text, part);
        nd_text_print(&text, "}");
        numd_call_free(p->call);
        p->call = NULL;
        st = nd_text_status(&text);
        if (!st.code) st = nd_outcome(numd_program_new(p->run->client, text.data, &p->call));
    }
    nd_text_free(&text);
    return st;
}

/* Warns by the reports, and drops those that only numctl asked for. */
static void read_reports(const program *p)
{
    for (const cJSON *call = p->calls; call; call = call->next) {
        const report_name names[REPORTS] = {name_report(call, JITTER), name_report(call, INFO)};
        nd_warn_of_rescues(string_of(call, "as"), numd_call_output(p->call, names[JITTER].text),
                           numd_call_output(p->call, names[INFO].text));
        for (int report = 0; report < REPORTS; report++) {
            numd_tensor unwanted;
            if (!*names[report].text || is_returned(p, names[report].text)) continue;
            numd_call_take(p->call, names[report].text, &unwanted);
            numd_tensor_free(&unwanted);
        }
    }
}

/* Lists the matrices if a call factors them without saying which triangle it means. */
static void add_if_in_doubt(const program *p, const char *name, const numd_tensor *matrices,
                            nd_asymmetry_search *search)
{
    for (const cJSON *call = p->calls; call; call = call->next) {
        const cJSON *upper = member_of(call, "upper");
        if (!factors(call) || (upper && !cJSON_IsNull(upper)) || strcmp(string_of(call, "a"), name))
            continue;
        search->items[search->count++] = (nd_asymmetry){name, nd_batch_of(matrices)};
        return;
    }
}

static nd_status run_and_warn(const program *p)
{
    nd_asymmetry_search search = {
        calloc(p->input_count + p->tensors.count + 1, sizeof(nd_asymmetry))};
    if (!search.items) return nd_no_host_memory();
    for (int i = 0; i < p->input_count; i++)
        add_if_in_doubt(p, p->inputs[i].pair.key, &p->inputs[i].tensor, &search);
    for (size_t i = 0; i < p->tensors.count; i++) {
        const nd_named_tensor *own = &p->tensors.items[i];
        if (!find_input(p, own->name)) add_if_in_doubt(p, own->name, &own->tensor, &search);
    }
    nd_begin_asymmetry_search(&search);
    const nd_status st = nd_outcome(numd_call_run(p->call));
    if (!st.code) read_reports(p);
    nd_end_asymmetry_search(&search, !st.code, "give its call \"upper\": false");
    free(search.items);
    return st;
}

/* ---- The command ---- */

static nd_status add_inputs(program *p)
{
    for (int i = 0; i < p->input_count; i++) {
        p->inputs[i].pair = nd_pair_split(p->run->operands[i + 1]);
        ND_TRY(check_is_used(p, p->inputs[i].pair.key));
    }
    for (const cJSON *call = p->calls; call; call = call->next)
        ND_TRY(load_system(p, call));
    for (int i = 0; i < p->input_count; i++)
        ND_TRY(nd_add_pair(p->run, p->call, &p->inputs[i].pair, &p->inputs[i].tensor));
    for (size_t i = 0; i < p->tensors.count; i++) {
        const nd_named_tensor *own = &p->tensors.items[i];
        if (!find_input(p, own->name)) numd_call_tensor(p->call, own->name, &own->tensor);
    }
    return nd_ok();
}

static nd_status run_program(program *p)
{
    ND_TRY(read_program(p));
    ND_TRY(ask_for_reports(p));
    ND_TRY(add_inputs(p));
    ND_TRY(run_and_warn(p));
    const char *path = p->run->options->output, *first = numd_call_output_name(p->call, 0);
    ND_TRY(nd_deliver_outputs(p->run, p->call, labels_of(p, first)));
    if (path && numd_call_output_name(p->call, 1) && !nd_file_holds_several(nd_file_kind_of(path)))
        nd_warn("%s holds only \"%s\"; .safetensors and .json hold all that is returned", path,
                first);
    return nd_ok();
}

nd_status nd_command_program(const nd_invocation *run)
{
    program p = {.run = run, .input_count = run->operand_count - 1};
    p.inputs = calloc(run->operand_count, sizeof *p.inputs);
    if (!p.inputs) return nd_no_host_memory();
    const nd_status st = run_program(&p);

    numd_call_free(p.call);
    for (int i = 0; i < p.input_count; i++) {
        numd_tensor_free(&p.inputs[i].tensor);
        nd_labels_clear(&p.inputs[i].labels);
    }
    free(p.inputs);
    nd_tensor_list_clear(&p.tensors);
    nd_json_free(&p.json);
    return st;
}
