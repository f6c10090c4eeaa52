#include "server/ops/cholesky/checks.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* ---- Refusals ---- */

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

/* non_finite is the input's first such element. */
static nd_status refuse_failure(const nd_matrices *matrices, const nd_factorization *result,
                                bool singular, nd_element non_finite)
{
    const nd_failures *failures = &result->failures;
    char remedy[96] = "jitter may help one that is singular or nearly so";
    if (result->largest_jitter > 0)
        snprintf(remedy, sizeof remedy, "a jitter of %g did not help", result->largest_jitter);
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

/* ---- Matrices ---- */

static nd_status factorize_or_refuse(nd_scratch *scratch, const nd_matrix_input *a,
                                     const nd_factor_plan *plan, nd_factorization *out)
{
    nd_triangle_check triangle = {0};
    nd_element non_finite = {.matrix = -1};
    if (!a->triangle_named)
        ND_TRY(nd_triangle_check_begin(scratch, a->value, &a->matrices, ND_SYMMETRIC, &triangle));
    if (plan->in_place) { /* Whatever a refusal would quote must be read before it is gone. */
        ND_TRY(nd_triangle_check_finish(&triangle));
        ND_TRY(nd_find_non_finite(scratch, a->value, &a->matrices, &non_finite));
    }
    ND_TRY(nd_factorize(scratch, plan, a->value, out));
    if (!plan->in_place) ND_TRY(nd_triangle_check_finish(&triangle));
    if (out->failures.count == 0) return nd_ok();

    bool singular = out->failures.info == ND_SINGULAR_INFO;
    if (!plan->in_place && !singular) {
        ND_TRY(nd_find_non_finite(scratch, a->value, &a->matrices, &non_finite));
        /* Whether a singular matrix's last pivot comes out above zero is luck. */
        if (plan->singular_limit > 0)
            ND_TRY(nd_is_semidefinite(scratch, plan, a->value, out, &singular));
    }
    return refuse_failure(&a->matrices, out, singular, non_finite);
}

nd_status nd_factorize_checked(nd_scratch *scratch, const nd_matrix_input *a, nd_factor_plan plan,
                               nd_factorization *out)
{
    const nd_proof regularity =
        plan.fast ? ND_PROVED_REGULAR_FAST_MATRIX : ND_PROVED_REGULAR_MATRIX;
    const bool probes = plan.solve && a->check && !nd_is_proved(a->value, regularity, &a->matrices);
    plan.singular_limit = probes ? a->singular_limit : 0;
    plan.in_place = nd_can_factor_in_place(scratch, &plan, a->value);
    if (!a->check) return nd_factorize(scratch, &plan, a->value, out);

    /* To check an input before it is overwritten takes a wait, which a small one does not repay.
     * A solve keeps all but a large one, to tell a singular matrix from an indefinite one. */
    plan.in_place &= a->value->tensor.block->bytes > (probes ? 64 * ND_MIB : ND_CELL_BYTES);
    ND_TRY(factorize_or_refuse(scratch, a, &plan, out));
    if (probes && !out->stumbled) nd_record_proof(a->value, regularity, &a->matrices);
    return nd_ok();
}

/* ---- Factors ---- */

nd_status nd_factor_check_begin(nd_scratch *scratch, const nd_matrix_input *factor,
                                nd_factor_use use, const nd_solve_task *solve, nd_factor_check *out)
{
    const nd_matrices *matrices = &factor->matrices;
    *out = (nd_factor_check){factor, use == ND_AS_FACTOR ? ND_PROVED_REGULAR_FACTOR
                                                         : ND_PROVED_REGULAR_TRIANGLE};
    if (!factor->check || factor->value->tensor.block->bytes == 0) return nd_ok();
    const nd_property shape = use == ND_AS_DIAGONAL ? ND_TRIANGULAR : ND_ZERO_ABOVE;
    out->probes = use != ND_AS_DIAGONAL && !nd_is_proved(factor->value, out->regularity, matrices);
    if (!out->probes && factor->triangle_named) return nd_ok();
    if (!out->probes)
        return nd_triangle_check_begin(scratch, factor->value, matrices, shape, &out->triangle);

    if (!factor->triangle_named)
        ND_TRY(nd_triangle_check_open(scratch, factor->value, matrices, shape, &out->triangle));
    /* The eigenvalues of T T^T are the squares of T's singular values. */
    const double limit = pow(factor->singular_limit, use == ND_AS_TRIANGLE ? 2 : 1);
    const nd_probe_task task = {*matrices, nd_tensor_data(&factor->value->tensor), limit,
                                .solve = solve,
                                .above = out->triangle.alarm ? out->triangle.alarm->data : NULL};
    return nd_probe_begin(scratch, task, &out->probe);
}

/* A probe that found something is taken again, this time to learn which matrices are singular. */
static nd_status count_singular(nd_scratch *scratch, const nd_probe_task *found, nd_failures *out)
{
    nd_tensor info;
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){ND_I32, {1, {found->matrices.batch}}}, &info));
    ND_TRY(nd_stream_fill(scratch->stream, nd_tensor_data(&info), 0, info.block->bytes));
    const nd_probe_task task = {found->matrices, found->factor, found->limit,
                                .info = nd_tensor_data(&info)};
    nd_probe probe;
    ND_TRY(nd_probe_begin(scratch, task, &probe));
    ND_TRY(nd_probe_finish(&probe, &(bool){false}));
    return nd_count_failures(scratch, &found->matrices, &info, out);
}

nd_status nd_factor_check_finish(nd_scratch *scratch, nd_factor_check *check)
{
    const nd_matrices *matrices = &check->factor->matrices;
    ND_TRY(nd_triangle_check_finish(&check->triangle));
    if (!check->probes) return nd_ok();
    bool singular;
    ND_TRY(nd_probe_finish(&check->probe, &singular));
    if (!singular) {
        nd_record_proof(check->factor->value, check->regularity, matrices);
        return nd_ok();
    }
    nd_failures failures;
    ND_TRY(count_singular(scratch, &check->probe.task, &failures));
    nd_element at;
    ND_TRY(nd_find_non_finite(scratch, check->factor->value, matrices, &at));
    if (at.matrix == failures.first && isinf(at.value)) return refuse_infinite(matrices, at);
    return refuse_singular(matrices, &failures,
                           check->regularity == ND_PROVED_REGULAR_FACTOR
                               ? "add to its diagonal before factoring it, as spd_solve's jitter "
                                 "does, or check=false computes it all the same"
                               : "check=false computes it all the same");
}
