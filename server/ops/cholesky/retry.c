#include "server/ops/cholesky/retry.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/element.h"
#include "kernels/elementwise/elementwise.h"
#include "server/ops/cholesky/singular.h"

/* Verdicts are read this many matrices at a time, which bounds the host memory they take. */
enum { SLICE = 1 << 17 };

/* The host's view of one slice of the batch. */
typedef struct {
    int64_t start, count;
    int32_t *info;
    int64_t *failures; /* indices in the whole batch */
    int64_t failure_count;
    void *jitter; /* in the plan's dtype */
} slice;

static nd_status factor_now(nd_scratch *scratch, const nd_factor_task *task, double singular_limit)
{
    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *workspace;
    ND_TRY(nd_scratch_block(scratch, kernels->factor_workspace(scratch->device, task), &workspace));
    ND_TRY(kernels->factor(scratch->stream, task, workspace->data));
    if (singular_limit == 0) return nd_ok();
    return nd_probe_now(
        scratch, (nd_probe_task){task->matrices, task->factor, singular_limit, .info = task->info});
}

/* A fast factor cannot show that a matrix is singular, only that it may be. */
static bool needs_confirming(const nd_factorization *job)
{
    return job->fast && job->singular_limit > 0;
}

bool nd_may_retry(const nd_factorization *job)
{
    return job->jitter > 0 || needs_confirming(job);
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

/* part has a row for each of the indices in rows, and whole one for each matrix. */
static nd_status move_rows(nd_scratch *scratch, bool scatter, const nd_block *rows, nd_block *part,
                           const nd_tensor *whole)
{
    const int64_t count = (int64_t)(rows->bytes / sizeof(int64_t));
    void *all = nd_tensor_data(whole);
    const nd_rows_task task = {scatter,
                               count,
                               (int64_t)part->bytes / count,
                               rows->data,
                               scatter ? all : part->data,
                               scatter ? part->data : all};
    return nd_elementwise_for(scratch->device)->move_rows(scratch->stream, &task);
}

/* Factors the slice's failed matrices again, with their diagonals shifted, and finds those that
 * still fail. */
static nd_status retry(const nd_factorization *job, slice *part, double shift)
{
    nd_scratch *scratch = job->a->scratch;
    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    const nd_matrices *all = &job->a->matrices;
    const size_t mark = nd_scratch_mark(scratch);
    const int64_t count = part->failure_count;
    nd_block *rows, *matrices, *info;
    ND_TRY(nd_scratch_block(scratch, count * sizeof(int64_t), &rows));
    ND_TRY(nd_scratch_block(scratch, job->factor.block->bytes / all->batch * count, &matrices));
    ND_TRY(nd_scratch_block(scratch, count * sizeof(int32_t), &info));
    ND_TRY(nd_block_send(rows, scratch->stream, 0, part->failures, rows->bytes));

    nd_block *factors = matrices;
    if (kernels->needs_apart(all)) ND_TRY(nd_scratch_block(scratch, matrices->bytes, &factors));

    nd_factor_task task = {*all, job->fast && !needs_confirming(job), matrices->data, factors->data,
                           info->data};
    task.matrices.batch = count;
    ND_TRY(move_rows(scratch, false, rows, matrices, &job->a->value->tensor));
    ND_TRY(kernels->shift_diagonal(scratch->stream, &task.matrices, matrices->data, 1, shift));
    ND_TRY(factor_now(scratch, &task, job->singular_limit));
    ND_TRY(move_rows(scratch, true, rows, factors, &job->factor));
    ND_TRY(move_rows(scratch, true, rows, info, &job->info));
    ND_TRY(nd_scratch_rewind(scratch, mark));
    return find_failures(scratch, &job->info, part);
}

static nd_status apply_jitter(nd_factorization *job, slice *part)
{
    const nd_dtype dtype = job->a->matrices.dtype;
    const size_t size = nd_dtype_size(dtype);
    memset(part->jitter, 0, part->count * size);
    for (int k = 0; k < job->tries && part->failure_count > 0; k++) {
        const double shift = job->jitter * pow(10, k);
        for (int64_t i = 0; i < part->failure_count; i++)
            nd_store_real(dtype, part->jitter, part->failures[i] - part->start, shift);
        job->largest_jitter = fmax(job->largest_jitter, shift);
        ND_TRY(retry(job, part, shift));
    }
    return nd_block_send(job->jitter_used.block, job->a->scratch->stream, part->start * size,
                         part->jitter, part->count * size);
}

static nd_status retry_slices(nd_factorization *job, slice *part)
{
    const int64_t batch = job->a->matrices.batch;
    for (part->start = 0; part->start < batch; part->start += SLICE) {
        part->count = ND_MIN(SLICE, batch - part->start);
        ND_TRY(find_failures(job->a->scratch, &job->info, part));
        job->stumbled |= part->failure_count > 0;
        if (part->failure_count > 0 && needs_confirming(job)) ND_TRY(retry(job, part, 0));
        if (job->jitter > 0) ND_TRY(apply_jitter(job, part));

        nd_failures *failures = &job->failures;
        if (part->failure_count > 0 && failures->count == 0) {
            failures->first = part->failures[0];
            failures->info = part->info[part->failures[0] - part->start];
        }
        failures->count += part->failure_count;
    }
    return nd_ok();
}

nd_status nd_retry_failures(nd_factorization *job)
{
    const size_t most = ND_MIN(SLICE, job->a->matrices.batch) + 1;
    slice part = {.info = malloc(most * sizeof(int32_t)),
                  .failures = malloc(most * sizeof(int64_t)),
                  .jitter = malloc(most * sizeof(double))};
    const nd_status st =
        part.info && part.failures && part.jitter ? retry_slices(job, &part) : nd_no_host_memory();
    free(part.info);
    free(part.failures);
    free(part.jitter);
    return st;
}

nd_status nd_is_semidefinite(const nd_factorization *failed, bool *out)
{
    nd_scratch *scratch = failed->a->scratch;
    const nd_matrices *all = &failed->a->matrices;
    const char *a = nd_tensor_data(&failed->a->value->tensor);
    const size_t bytes = failed->factor.block->bytes / all->batch;
    const nd_cholesky_kernels *kernels = nd_cholesky_for(scratch->device);
    nd_block *room = NULL;
    *out = false;
    if (kernels->needs_apart(all) && nd_scratch_block(scratch, bytes, &room).code) return nd_ok();
    void *const factor = nd_tensor_data(&failed->factor), *const copy = room ? room->data : factor;
    nd_factor_task task = {*all, .a = copy, .factor = factor, nd_tensor_data(&failed->info)};
    task.matrices.batch = 1;
    ND_TRY(nd_stream_copy(scratch->stream, copy, a + failed->failures.first * bytes, bytes));

    /* Rounding errors add up as the root of n. The shift is for a row of zeros. */
    const double scale = 1 + failed->singular_limit * sqrt((double)all->n);
    const double shift = all->dtype == ND_F32 ? FLT_MIN : DBL_MIN;
    ND_TRY(kernels->shift_diagonal(scratch->stream, &task.matrices, copy, scale, shift));
    ND_TRY(factor_now(scratch, &task, 0));
    int32_t info;
    ND_TRY(nd_block_fetch(failed->info.block, scratch->stream, 0, &info, sizeof info));
    *out = info == 0;
    return nd_ok();
}
