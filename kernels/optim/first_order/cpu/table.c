#include "kernels/optim/first_order/cpu/passes.h"
#include "kernels/optim/first_order/reduce.h"

/* Long enough for the processor's prefetching to get into its stride. */
enum { CHUNK_SIZE = 1 << 16 };

/* Rough nanoseconds for an element. */
#define MEASURE_COST 0.25
#define STEP_COST 2.0

static size_t workspace_bytes(const nd_device *device, const nd_step_task *task)
{
    (void)device;
    return nd_plan_step(task, CHUNK_SIZE, NULL).bytes;
}

/* Returns the number of elements in the average chunk. */
static double fill_entries(const nd_step_task *task, const nd_plan *plan)
{
    int64_t elements = 0;
    for (int64_t i = 0; i < plan->count; i++) {
        plan->entries[i] = nd_plan_entry(task, plan, i, i ? &plan->entries[i - 1] : NULL);
        elements += task->tensors[i].count;
    }
    return (double)elements / (double)ND_MAX(plan->chunks, 1);
}

static nd_status judge(nd_stream *stream, const nd_plan *plan, double chunk_length)
{
    ND_TRY(nd_parallel_for(stream, plan->chunks, chunk_length * MEASURE_COST, nd_passes.measure,
                           plan));
    nd_measure all = nd_no_measure();
    for (int64_t i = 0; i < plan->count; i++) {
        nd_step_entry *entry = &plan->entries[i];
        for (int64_t k = 0; k < entry->chunks; k++)
            entry->grad_squares += plan->grad_squares[entry->first_chunk + k];
        all = nd_join_measures(all, nd_measure_of(plan, i));
    }
    *plan->verdict = nd_verdict_on(plan, all);
    return nd_ok();
}

static void settle(const nd_plan *plan, nd_step_entry *entry)
{
    nd_dry_run all = {0};
    for (int64_t k = 0; k < entry->chunks; k++)
        all = nd_join_dry_runs(all, plan->findings[entry->first_chunk + k]);
    nd_settle_dry_run(plan->rule, entry, all);
}

static nd_status step(nd_stream *stream, const nd_step_task *task, void *workspace)
{
    const nd_plan plan = nd_plan_step(task, CHUNK_SIZE, workspace);
    const double length = fill_entries(task, &plan);
    if (plan.measures) {
        ND_TRY(judge(stream, &plan, length));
        if (task->only_measures || nd_is_refused(&plan)) return nd_ok();
        for (int64_t i = 0; i < plan.count; i++)
            nd_set_clipping(&plan, &plan.entries[i]);
    }
    if (plan.has_dry_runs) {
        ND_TRY(nd_parallel_for(stream, plan.chunks, length * STEP_COST, nd_passes.dry_run, &plan));
        for (int64_t i = 0; i < plan.count; i++)
            if (plan.entries[i].has_dry_run) settle(&plan, &plan.entries[i]);
    }
    return nd_parallel_for(stream, plan.chunks, length * STEP_COST, nd_passes.apply, &plan);
}

const nd_first_order_kernels nd_first_order_cpu = {workspace_bytes, step, nd_average_on_cpu};
