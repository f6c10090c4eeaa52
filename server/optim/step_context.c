#include "server/optim/step_context.h"

#include "kernels/common/workspace.h"

/* The verdict shares a block with the workspace, since each allocation shows in a short step. */
static nd_status take_verdict(nd_step_context *context, size_t workspace_bytes, void **workspace)
{
    nd_block *block;
    ND_TRY(nd_scratch_block(context->scratch, 256 + workspace_bytes, &block));
    nd_workspace room = {block->data};
    context->task.verdict = ND_TAKE(&room, nd_step_verdict, 1);
    *workspace = ND_TAKE(&room, char, (int64_t)workspace_bytes);
    return nd_ok();
}

nd_status nd_enqueue_first_order(nd_step_context *context)
{
    const nd_device *device = context->scratch->device;
    const nd_first_order_kernels *kernels = nd_first_order_for(device);
    void *workspace;
    ND_TRY(take_verdict(context, kernels->workspace(device, &context->task), &workspace));
    return kernels->step(context->scratch->stream, &context->task, workspace);
}

nd_status nd_enqueue_verdict(nd_step_context *context)
{
    nd_step_task *task = &context->task;
    task->only_measures = true;
    if (task->check || task->clip_norm > 0) return nd_enqueue_first_order(context);
    const nd_step_verdict unseen = {{(float)(1 / task->grad_scale), 1}, .non_finite = -1};
    ND_TRY(take_verdict(context, 0, &(void *){NULL}));
    /* A copy from pageable memory has read its source by the time it returns. */
    return nd_stream_copy(context->scratch->stream, task->verdict, &unseen, sizeof unseen);
}
