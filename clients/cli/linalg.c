/* cholesky and solve. */
#include <inttypes.h>

#include "clients/cli/commands.h"
#include "clients/cli/warnings.h"

#define SHOWN_LOG_DETS 10

/* The daemon's remedies name an op's arguments, for which these commands have options. */
static nd_status with_options_named(nd_status st)
{
    static const char *const wordings[][2] = {
        {"upper=true", "--upper"},
        {"upper=false", "--lower"},
        {"check=false gives info for each matrix", "--no-check gives NaN for such a matrix"},
        {"check=false", "--no-check"},
        {"jitter may", "--jitter may"},
    };
    for (size_t i = 0; i < ND_COUNT(wordings); i++) {
        const char *at = strstr(st.message, wordings[i][0]);
        if (at)
            st = nd_fail(st.code, "%.*s%s%s", (int)(at - st.message), st.message, wordings[i][1],
                         at + strlen(wordings[i][0]));
    }
    return st;
}

/* Runs cholesky, or spd_solve if it solves, and delivers the result, which the caller then frees.
 */
static nd_status factorize(const nd_invocation *run, const nd_system *system, bool solves,
                           numd_tensor *result)
{
    const char *output = solves ? "x" : "factor";
    numd_call *call;
    ND_TRY(nd_outcome(numd_call_new(run->client, solves ? "spd_solve" : "cholesky", &call)));
    numd_call_tensor(call, "a", &system->matrix);
    if (solves) numd_call_tensor(call, "b", &system->b);
    nd_add_factoring_options(run->options, call);
    nd_status st = with_options_named(nd_outcome(numd_call_run(call)));
    if (!st.code) st = nd_outcome(numd_call_take(call, output, result));
    if (!st.code)
        nd_warn_of_rescues(NULL, numd_call_output(call, "jitter"), numd_call_output(call, "info"));
    numd_call_free(call);

    const nd_encoder_tensor view = nd_memory_tensor(output, result);
    return st.code ? st : nd_deliver(run, &view, 1, &system->labels);
}

static nd_status factorize_and_warn(const nd_invocation *run, const nd_system *system, bool solves,
                                    numd_tensor *result)
{
    nd_asymmetry first = {.matrices = nd_batch_of(&system->matrix)};
    nd_asymmetry_search search = {&first, run->options->upper ? 0 : 1};
    nd_begin_asymmetry_search(&search);
    const nd_status st = factorize(run, system, solves, result);
    nd_end_asymmetry_search(&search, !st.code, "say --lower");
    return st;
}

static void print_log_dets(FILE *out, const numd_tensor *factor)
{
    const nd_batch b = nd_batch_of(factor);
    for (int64_t matrix = 0; matrix < ND_MIN(b.count, SHOWN_LOG_DETS); matrix++) {
        double sum = 0;
        for (int64_t i = 0; i < b.n; i++)
            sum += log(nd_batch_entry(&b, matrix, i, i));
        if (factor->rank > 2) fprintf(out, "matrix %" PRId64 ": ", matrix);
        fprintf(out, "log det %.12g\n", 2 * sum);
    }
    if (b.count > SHOWN_LOG_DETS)
        fprintf(out, "and %" PRId64 " more; the op cholesky_logdet gives them all\n",
                b.count - SHOWN_LOG_DETS);
}

nd_status nd_command_cholesky(const nd_invocation *run)
{
    nd_system system;
    numd_tensor factor = {0};
    nd_status st = nd_system_load(run, "a", run->operands[0], NULL, &system);
    if (!st.code) st = factorize_and_warn(run, &system, false, &factor);
    if (!st.code) print_log_dets(run->options->output ? stdout : stderr, &factor);
    nd_system_free(&system);
    numd_tensor_free(&factor);
    return st;
}

nd_status nd_command_solve(const nd_invocation *run)
{
    nd_system system;
    numd_tensor x = {0};
    nd_status st = nd_system_load(run, "a", run->operands[0], run->operands[1], &system);
    if (!st.code) st = factorize_and_warn(run, &system, true, &x);
    nd_system_free(&system);
    numd_tensor_free(&x);
    return st;
}
