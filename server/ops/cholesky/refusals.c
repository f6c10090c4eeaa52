#include "server/ops/cholesky/refusals.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "server/ops/cholesky/singular.h"

static nd_status refuse_singular(const nd_matrices *matrices, const nd_failures *failures,
                                 const char *remedy)
{
    nd_status st =
        nd_fail(ND_SINGULAR,
                "%s is singular to working precision: its rows depend on one another "
                "but for rounding, so the result would be noise (%" PRId64 " failed in all); %s",
                nd_name_matrix(matrices, failures->first).text, failures->count, remedy);
    nd_status_add_detail(&st, "index", failures->first);
    if (failures->info > 0) nd_status_add_detail(&st, "minor", failures->info);
    nd_status_add_detail(&st, "failed", failures->count);
    return st;
}

static nd_status refuse_infinite(const nd_matrices *matrices, nd_element at)
{
    nd_status st =
        nd_fail(ND_BAD_ARGUMENT, "factor: element [%" PRId64 ", %" PRId64 "] of %s is infinite",
                at.row, at.column, nd_name_matrix(matrices, at.matrix).text);
    nd_status_add_detail(&st, "index", at.matrix);
    nd_status_add_detail(&st, "row", at.row);
    nd_status_add_detail(&st, "column", at.column);
    return st;
}

nd_status nd_refuse_failures(const nd_factorization *failed, const nd_element *found)
{
    const nd_matrices *matrices = &failed->a->matrices;
    const nd_failures *failures = &failed->failures;
    nd_element non_finite = found ? *found : (nd_element){.matrix = -1};
    bool singular = failures->info == ND_SINGULAR_INFO;
    if (!found && !singular) {
        ND_TRY(nd_find_non_finite(failed->a, &non_finite));
        /* Whether a singular matrix's last pivot comes out above zero is luck. */
        if (failed->singular_limit > 0) ND_TRY(nd_is_semidefinite(failed, &singular));
    }
    char remedy[96] = "jitter may help one that is singular or nearly so";
    if (failed->largest_jitter > 0)
        snprintf(remedy, sizeof remedy, "a jitter of %g did not help", failed->largest_jitter);
    if (singular) return refuse_singular(matrices, failures, remedy);

    const nd_matrix_name which = nd_name_matrix(matrices, failures->first);
    nd_status st =
        non_finite.matrix == failures->first
            ? nd_fail(ND_NOT_POSITIVE_DEFINITE,
                      "%s cannot be factored: element [%" PRId64 ", %" PRId64 "] is %s (%" PRId64
                      " failed in all); check=false gives info for each matrix instead",
                      which.text, non_finite.row, non_finite.column,
                      isnan(non_finite.value) ? "NaN" : "infinite", failures->count)
            : nd_fail(ND_NOT_POSITIVE_DEFINITE,
                      "%s is not positive definite: the pivot of its leading minor of order %d is "
                      "not a finite positive number (%" PRId64 " failed in all); %s, and "
                      "check=false gives info for each matrix instead",
                      which.text, failures->info, failures->count, remedy);
    nd_status_add_detail(&st, "index", failures->first);
    nd_status_add_detail(&st, "minor", failures->info);
    nd_status_add_detail(&st, "failed", failures->count);
    return st;
}

/* The probe is taken again, this time to learn which matrices are singular. */
nd_status nd_refuse_singular_factors(const nd_matrix_input *factor, double limit,
                                     const char *remedy)
{
    nd_scratch *scratch = factor->scratch;
    const nd_matrices *matrices = &factor->matrices;
    nd_factorization found = {factor};
    nd_element at;
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){ND_I32, {1, {matrices->batch}}}, &found.info));
    int32_t *info = nd_tensor_data(&found.info);
    ND_TRY(nd_stream_fill(scratch->stream, info, 0, found.info.block->bytes));
    ND_TRY(nd_probe_now(scratch, (nd_probe_task){*matrices, nd_tensor_data(&factor->value->tensor),
                                                 limit, .info = info}));
    ND_TRY(nd_retry_failures(&found));
    ND_TRY(nd_find_non_finite(factor, &at));
    if (at.matrix == found.failures.first && isinf(at.value)) return refuse_infinite(matrices, at);
    return refuse_singular(matrices, &found.failures, remedy);
}
