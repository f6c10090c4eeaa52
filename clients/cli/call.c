/* call OP KEY=VALUE... */
#include <stdlib.h>

#include "clients/cli/commands.h"

nd_status nd_command_call_check(const nd_invocation *run)
{
    return nd_check_pairs(run, 1);
}

/* The file that is given for that key, or NULL. */
static const char *file_for(const nd_invocation *run, const char *key)
{
    for (int i = 1; i < run->operand_count; i++) {
        const nd_pair pair = nd_pair_split(run->operands[i]);
        if (!strcmp(pair.key, key) && nd_pair_is_file(&pair)) return pair.value;
    }
    return NULL;
}

nd_status nd_command_call(const nd_invocation *run)
{
    numd_tensor *inputs = calloc(run->operand_count, sizeof *inputs);
    if (!inputs) return nd_no_host_memory();
    const char *key = nd_matrix_key(run->operands[0]);
    const char *matrix = key ? file_for(run, key) : NULL, *b = key ? file_for(run, "b") : NULL;
    nd_system system = {0};
    numd_call *call;
    nd_status st = nd_outcome(numd_call_new(run->client, run->operands[0], &call));
    if (!st.code && key) st = nd_system_load(run, key, matrix, b, &system);
    if (!st.code && matrix) numd_call_tensor(call, key, &system.matrix);
    if (!st.code && b) numd_call_tensor(call, "b", &system.b);
    for (int i = 1; !st.code && i < run->operand_count; i++) {
        const nd_pair pair = nd_pair_split(run->operands[i]);
        if (pair.value != matrix && pair.value != b) st = nd_add_pair(run, call, &pair, &inputs[i]);
    }
    if (!st.code) nd_add_factoring_options(run->options, call);
    if (!st.code) st = nd_outcome(numd_call_run(call));
    const char *first = numd_call_output_name(call, 0);
    const bool solved = first && !strcmp(first, "x");
    if (!st.code) st = nd_deliver_outputs(run, call, solved ? &system.labels : NULL);

    nd_system_free(&system);
    numd_call_free(call);
    for (int i = 0; i < run->operand_count; i++)
        numd_tensor_free(&inputs[i]);
    free(inputs);
    return st;
}
