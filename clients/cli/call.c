/* call OP KEY=VALUE... */
#include <stdlib.h>

#include "clients/cli/commands.h"
#include "common/parse.h"

#define STORE_PREFIX "store."

nd_status nd_command_call_check(const nd_invocation *run)
{
    return nd_check_pairs(run, 1);
}

static bool reads_upper_triangle(const nd_invocation *run)
{
    bool upper = false;
    for (int i = 1; i < run->operand_count; i++)
        if (!strncmp(run->operands[i], "upper=", 6)) nd_parse_bool(run->operands[i] + 6, &upper);
    return upper;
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
        ND_TRY(nd_load_input(run, value, key, 0, input));
        if (nd_is_symmetric_input(run, key))
            nd_warn_if_asymmetric(value, input, reads_upper_triangle(run));
        numd_call_tensor(call, key, input);
    } else {
        numd_call_text(call, key, value);
    }
    return nd_ok();
}

static nd_status deliver_outputs(const nd_invocation *run, const numd_call *call)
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
    const nd_status st = nd_deliver(run, views, count);
    free(views);
    return st;
}

nd_status nd_command_call(const nd_invocation *run)
{
    numd_tensor *inputs = calloc(run->operand_count, sizeof *inputs);
    if (!inputs) return nd_no_host_memory();
    numd_call *call;
    nd_status st = nd_outcome(numd_call_new(run->client, run->operands[0], &call));
    for (int i = 1; !st.code && i < run->operand_count; i++)
        st = add_pair(run, call, run->operands[i], &inputs[i]);
    if (!st.code) st = nd_outcome(numd_call_run(call));
    if (!st.code) st = deliver_outputs(run, call);

    numd_call_free(call);
    for (int i = 0; i < run->operand_count; i++)
        numd_tensor_free(&inputs[i]);
    free(inputs);
    return st;
}
