#include "server/ops/cholesky/factorize.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/element.h"
#include "kernels/elementwise/elementwise.h"
#include "server/ops/cholesky/singular.h"

/* Verdicts are read this many matrices at a time, which bounds the host memory they take. */
enum { SLICE = 1 << 17 };

/* A fast factor is that of a matrix up to 1e-3 away, so it cannot tell a smaller eigenvalue from 0.
 */
#define FAST_SINGULAR_LIMIT 2e-3

/* The host's view of one slice of the batch. */
typedef struct {
    int64_t start, count;
    int32_t *info;
    int64_t *failures; /* indices in the whole batch */
    int64_t failure_count;
    void *jitter; /* in the plan's dtype */
} slice;

/* solve may be NULL, and must be if singular_limit is 0. */
static nd_status attempt(nd_scratch *scratch, const nd_factor_task *task, double singular_limit,
                         const nd_solve_task *solve)
{
    if (task->matrices.batch == 0) return nd_ok();
    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->factor_workspace(scratch->device, task), &workspace));
    ND_TRY(kernels->factor(scratch->stream, task, workspace->data));
    if (singular_limit == 0) return nd_ok();

    const nd_probe_task search = {task->matrices, task->factor,
                                  task->fast ? FAST_SINGULAR_LIMIT : singular_limit,
                                  .info = task->info, .solve = solve};
    nd_probe probe;
    ND_TRY(nd_probe_begin(scratch, search, &probe));
    return nd_probe_finish(&probe, &(bool){false});
}

static bool needs_confirming(const nd_factor_plan *plan)
{
    return plan->fast && plan->singular_limit > 0;
}

static bool may_retry(const nd_factor_plan *plan)
{
    return plan->jitter > 0 || needs_confirming(plan);
}

static nd_status find_failures(nd_scratch *scratch, const nd_tensor *info, slice *part)
{
    ND_TRY(nd_block_fetch(info->block, scratch->stream, part->start * sizeof(int32_t), part->info,
                          part->count * sizeof(int32_t)));
    part->failure_count = 0;
    for (int64_t i = 0; i < part->count; i++)
        if (part->info[i]) part->failures[part->failure_count++] = part->start + i;
    return nd_ok();
}

/* part has a row for each of the indices in rows. */
static nd_status gather(nd_scratch *scratch, const nd_block *rows, nd_block *part,
                        const nd_block *whole)
{
    const int64_t count = (int64_t)(rows->bytes / sizeof(int64_t));
    const nd_rows_task task = {
        .count = count, (int64_t)part->bytes / count, rows->data, part->data, whole->data};
    return nd_elementwise_for(scratch->device)->move_rows(scratch->stream, &task);
}

static nd_status scatter(nd_scratch *scratch, const nd_block *rows, const nd_block *part,
                         nd_block *whole)
{
    const int64_t count = (int64_t)(rows->bytes / sizeof(int64_t));
    const nd_rows_task task = {
        .scatter = true, count, (int64_t)part->bytes / count, rows->data, whole->data, part->data};
    return nd_elementwise_for(scratch->device)->move_rows(scratch->stream, &task);
}

/* Factors the slice's failed matrices again, with their diagonals shifted, and finds those that
 * still fail. */
static nd_status retry(nd_scratch *scratch, const nd_factor_plan *plan, const nd_tensor *a,
                       slice *part, double shift, const nd_factorization *result)
{
    const size_t mark = nd_scratch_mark(scratch);
    const int64_t count = part->failure_count;
    nd_block *rows, *matrices, *info;
    ND_TRY(nd_scratch_block(scratch, count * sizeof(int64_t), &rows));
    ND_TRY(nd_scratch_block(scratch, a->block->bytes / plan->matrices.batch * count, &matrices));
    ND_TRY(nd_scratch_block(scratch, count * sizeof(int32_t), &info));
    ND_TRY(nd_block_send(rows, scratch->stream, 0, part->failures, rows->bytes));

    nd_block *factors = matrices;
    if (nd_cholesky_for(scratch->device)->prefers_apart(&plan->matrices))
        ND_TRY(nd_scratch_block(scratch, matrices->bytes, &factors));

    nd_factor_task task = {plan->matrices, plan->fast && !needs_confirming(plan), matrices->data,
                           factors->data, info->data};
    task.matrices.batch = count;
    ND_TRY(gather(scratch, rows, matrices, a->block));
    ND_TRY(nd_cholesky_for(scratch->device)
               ->shift_diagonal(scratch->stream, &task.matrices, matrices->data, 1, shift));
    ND_TRY(attempt(scratch, &task, plan->singular_limit, NULL));
    ND_TRY(scatter(scratch, rows, factors, result->factor.block));
    ND_TRY(scatter(scratch, rows, info, result->info.block));
    ND_TRY(nd_scratch_rewind(scratch, mark));
    return find_failures(scratch, &result->info, part);
}

static nd_status apply_jitter(nd_scratch *scratch, const nd_factor_plan *plan, const nd_tensor *a,
                              slice *part, nd_factorization *result)
{
    const nd_dtype dtype = plan->matrices.dtype;
    const size_t size = nd_dtype_size(dtype);
    memset(part->jitter, 0, part->count * size);
    for (int k = 0; k < plan->tries && part->failure_count > 0; k++) {
        const double shift = plan->jitter * pow(10, k);
        for (int64_t i = 0; i < part->failure_count; i++)
            nd_store_real(dtype, part->jitter, part->failures[i] - part->start, shift);
        result->largest_jitter = fmax(result->largest_jitter, shift);
        ND_TRY(retry(scratch, plan, a, part, shift, result));
    }
    return nd_block_send(result->jitter.block, scratch->stream, part->start * size, part->jitter,
                         part->count * size);
}

static nd_status judge_slices(nd_scratch *scratch, const nd_factor_plan *plan, const nd_tensor *a,
                              slice *part, nd_factorization *result)
{
    for (part->start = 0; part->start < plan->matrices.batch; part->start += SLICE) {
        part->count = ND_MIN(SLICE, plan->matrices.batch - part->start);
        ND_TRY(find_failures(scratch, &result->info, part));
        result->stumbled |= part->failure_count > 0;
        if (part->failure_count > 0 && needs_confirming(plan))
            ND_TRY(retry(scratch, plan, a, part, 0, result));
        if (plan->jitter > 0) ND_TRY(apply_jitter(scratch, plan, a, part, result));

        nd_failures *failures = &result->failures;
        if (part->failure_count > 0 && failures->count == 0) {
            failures->first = part->failures[0];
            failures->info = part->info[part->failures[0] - part->start];
        }
        failures->count += part->failure_count;
    }
    return nd_ok();
}

static nd_status judge(nd_scratch *scratch, const nd_factor_plan *plan, const nd_tensor *a,
                       nd_factorization *result)
{
    const size_t most = ND_MIN(SLICE, plan->matrices.batch) + 1;
    slice part = {.info = malloc(most * sizeof(int32_t)),
                  .failures = malloc(most * sizeof(int64_t)),
                  .jitter = malloc(most * sizeof(double))};
    const nd_status st = part.info && part.failures && part.jitter
                             ? judge_slices(scratch, plan, a, &part, result)
                             : nd_no_host_memory();
    free(part.info);
    free(part.failures);
    free(part.jitter);
    return st;
}

nd_status nd_count_failures(nd_scratch *scratch, const nd_matrices *matrices, const nd_tensor *info,
                            nd_failures *out)
{
    nd_factorization result = {.info = *info};
    const nd_status st = judge(scratch, &(nd_factor_plan){*matrices}, NULL, &result);
    *out = result.failures;
    return st;
}

nd_status nd_is_semidefinite(nd_scratch *scratch, const nd_factor_plan *plan, const nd_value *a,
                             const nd_factorization *failed, bool *out)
{
    const nd_block *whole = a->tensor.block;
    const size_t bytes = whole->bytes / plan->matrices.batch;
    void *const copy = nd_tensor_data(&failed->factor);
    nd_factor_task task = {plan->matrices, .a = copy, .factor = copy,
                           nd_tensor_data(&failed->info)};
    task.matrices.batch = 1;
    ND_TRY(nd_stream_copy(scratch->stream, copy,
                          (const char *)whole->data + failed->failures.first * bytes, bytes));

    /* Rounding errors add up as the root of n. The shift is for a row of zeros. */
    const double scale = 1 + plan->singular_limit * sqrt((double)plan->matrices.n);
    const double shift = plan->matrices.dtype == ND_F32 ? FLT_MIN : DBL_MIN;
    ND_TRY(nd_cholesky_for(scratch->device)
               ->shift_diagonal(scratch->stream, &task.matrices, copy, scale, shift));
    ND_TRY(attempt(scratch, &task, 0, NULL));
    int32_t info;
    ND_TRY(nd_block_fetch(failed->info.block, scratch->stream, 0, &info, sizeof info));
    *out = info == 0;
    return nd_ok();
}

bool nd_can_factor_in_place(const nd_scratch *scratch, const nd_factor_plan *plan,
                            const nd_value *a)
{
    return !may_retry(plan) && nd_value_is_reusable(a, scratch) &&
           !nd_cholesky_for(scratch->device)->prefers_apart(&plan->matrices);
}

nd_status nd_factorize(nd_scratch *scratch, const nd_factor_plan *plan, const nd_value *a,
                       nd_factorization *out)
{
    const nd_spec *spec = &a->tensor.spec;
    const nd_shape batch = nd_shape_prefix(&spec->shape, spec->shape.rank - 2);
    *out = (nd_factorization){.factor = a->tensor};
    if (!plan->in_place) ND_TRY(nd_scratch_tensor(scratch, spec, &out->factor));
    ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){ND_I32, batch}, &out->info));
    if (plan->jitter > 0)
        ND_TRY(nd_scratch_tensor(scratch, &(nd_spec){spec->dtype, batch}, &out->jitter));

    const size_t mark = nd_scratch_mark(scratch);
    const nd_factor_task task = {plan->matrices, plan->fast, nd_tensor_data(&a->tensor),
                                 nd_tensor_data(&out->factor), nd_tensor_data(&out->info)};
    /* A retry would waste the solve, so then only one that costs next to nothing goes along. */
    nd_solve_task solve = plan->solve ? *plan->solve : (nd_solve_task){0};
    solve.factor = task.factor;
    const bool solves = plan->solve && plan->singular_limit > 0 &&
                        (!may_retry(plan) || (solve.columns == 1 && !solve.shared_factor));
    ND_TRY(attempt(scratch, &task, plan->singular_limit, solves ? &solve : NULL));
    ND_TRY(nd_scratch_rewind(scratch, mark));
    ND_TRY(judge(scratch, plan, &a->tensor, out));
    out->solved = solves && !out->stumbled;
    return nd_ok();
}
