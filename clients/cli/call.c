/* call OP KEY=VALUE... */
#include <stdlib.h>

#include "clients/cli/commands.h"

#define STORE_PREFIX "store."

nd_status nd_command_call_check(const nd_invocation *run)
{
    return nd_check_pairs(run, 1);
}

/* The key of a linear-algebra op's matrix, or NULL for another op, which may have an "a" too. */
static const char *matrix_key(const char *op)
{
    if (!strcmp(op, "cholesky") || !strcmp(op, "spd_solve")) return "a";
    return strstr(op, "cholesky_") || !strcmp(op, "triangular_solve") ? "factor" : NULL;
}

/* The file that is given for that key, or NULL. */
static const char *file_for(const nd_invocation *run, const char *key)
{
    for (int i = 1; i < run->operand_count; i++) {
        const nd_pair pair = nd_pair_split(run->operands[i]);
        if (!strcmp(pair.key, key) && *pair.value != '@' && nd_names_file(pair.value))
            return pair.value;
    }
    return NULL;
}

/* A file's tensor goes into *input, which the caller frees after the call. */
static nd_status add_pair(const nd_invocation *run, numd_call *call, const char *operand,
                          numd_tensor *input)
{
    const nd_pair pair = nd_pair_split(operand);
    const char *key = pair.key, *value = pair.value;
    if (!strncmp(key, STORE_PREFIX, strlen(STORE_PREFIX))) {
        numd_call_store(call, key + strlen(STORE_PREFIX), value);
    } else if (*value == '@') {
        numd_call_buffer(call, key, value + 1);
    } else if (nd_names_file(value)) {
        ND_TRY(nd_load_input(run, value, key, run->options->reading, input));
        numd_call_tensor(call, key, input);
    } else {
        numd_call_text(call, key, value);
    }
    return nd_ok();
}

static nd_status deliver_outputs(const nd_invocation *run, const numd_call *call,
                                 const nd_labels *labels)
{
    size_t count = 0;
    while (numd_call_output_name(call, count))
        count++;
    nd_encoder_tensor *views = calloc(count + 1, sizeof *views);
    if (!views) return nd_no_host_memory();
    for (size_t i = 0; i < count; i++) {
        const char *name = numd_call_output_name(call, i);
        views[i] = nd_memory_tensor(name, numd_call_output(call, name));
    }
    const bool solved = count && !strcmp(views->name, "x");
    const nd_status st = nd_deliver(run, views, count, solved ? labels : NULL);
    free(views);
    return st;
}

nd_status nd_command_call(const nd_invocation *run)
{
    numd_tensor *inputs = calloc(run->operand_count, sizeof *inputs);
    if (!inputs) return nd_no_host_memory();
    const char *key = matrix_key(run->operands[0]);
    const char *matrix = key ? file_for(run, key) : NULL, *b = key ? file_for(run, "b") : NULL;
    nd_system system = {0};
    numd_call *call;
    nd_status st = nd_outcome(numd_call_new(run->client, run->operands[0], &call));
    if (!st.code && key) st = nd_system_load(run, key, matrix, b, &system);
    if (!st.code && matrix) numd_call_tensor(call, key, &system.matrix);
    if (!st.code && b) numd_call_tensor(call, "b", &system.b);
    for (int i = 1; !st.code && i < run->operand_count; i++) {
        const char *value = nd_pair_split(run->operands[i]).value;
        if (value != matrix && value != b) st = add_pair(run, call, run->operands[i], &inputs[i]);
    }
    if (!st.code) nd_add_factoring_options(run->options, call);
    if (!st.code) st = nd_outcome(numd_call_run(call));
    if (!st.code) st = deliver_outputs(run, call, &system.labels);

    nd_system_free(&system);
    numd_call_free(call);
    for (int i = 0; i < run->operand_count; i++)
        numd_tensor_free(&inputs[i]);
    free(inputs);
    return st;
}
