/* The commonest calls, each as one function. */
#include "clients/c/error.h"

/* Runs an op of a, and of b if that is not NULL, for one of its outputs. */
static numd_status run_for(numd_client *client, const char *op, const numd_tensor *a,
                           const numd_tensor *const *b, const char *output, numd_tensor *out)
{
    ND_REQUIRE(out);
    numd_call *call;
    numd_status status = numd_call_new(client, op, &call);
    numd_call_tensor(call, "a", a);
    if (b) numd_call_tensor(call, "b", *b);
    *out = (numd_tensor){0};
    if (!status) status = numd_call_run(call);
    if (!status) status = numd_call_take(call, output, out);
    numd_call_free(call);
    return status;
}

numd_status numd_cholesky(numd_client *client, const numd_tensor *a, numd_tensor *factor)
{
    return run_for(client, "cholesky", a, NULL, "factor", factor);
}

numd_status numd_solve(numd_client *client, const numd_tensor *a, const numd_tensor *b,
                       numd_tensor *x)
{
    return run_for(client, "spd_solve", a, &b, "x", x);
}
