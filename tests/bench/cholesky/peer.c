#include "tests/bench/cholesky/peer.h"

#include "kernels/device/cuda.h"

static nd_status check(cusolverStatus_t result)
{
    if (result == CUSOLVER_STATUS_SUCCESS) return nd_ok();
    return nd_fail(ND_DEVICE_ERROR, "cuSOLVER failed with status %d", (int)result);
}

/* cuSOLVER is column-major, so its upper triangle is our lower one. */
static cublasFillMode_t fill_mode(bool upper)
{
    return upper ? CUBLAS_FILL_MODE_LOWER : CUBLAS_FILL_MODE_UPPER;
}

nd_status peer_open(nd_stream *stream, peer_solver *peer)
{
    *peer = (peer_solver){.lanes[0].stream = stream};
    for (int i = 0; i < PEER_STREAMS; i++) {
        peer_lane *lane = &peer->lanes[i];
        if (i > 0) ND_TRY(stream->device->open_stream(stream->device, &lane->stream));
        ND_TRY(check(cusolverDnCreate(&lane->handle)));
        ND_TRY(check(cusolverDnSetStream(lane->handle, nd_cuda_stream(lane->stream))));
        ND_TRY(nd_cuda_check(cudaEventCreateWithFlags(&lane->reached, cudaEventDisableTiming),
                             "making an event"));
    }
    return nd_ok();
}

void peer_close(peer_solver *peer)
{
    for (int i = 0; i < PEER_STREAMS; i++) {
        peer_lane *lane = &peer->lanes[i];
        if (lane->reached) cudaEventDestroy(lane->reached);
        if (lane->handle) cusolverDnDestroy(lane->handle);
        if (i > 0 && lane->stream) lane->stream->device->close_stream(lane->stream);
    }
}

const char *peer_route_name(peer_route route)
{
    static const char *const names[] = {"batched", "single", "8 streams"};
    return names[route];
}

bool peer_route_suits(peer_route route, const nd_matrices *matrices)
{
    if (route == PEER_BATCHED) return matrices->n <= 2048 || matrices->batch >= 8;
    if (route == PEER_PARALLEL && matrices->batch == 1) return false;
    return matrices->batch <= 64 || matrices->n >= 1024;
}

nd_status peer_workspace(const peer_solver *peer, const nd_matrices *matrices, size_t *bytes)
{
    cusolverDnHandle_t handle = peer->lanes[0].handle;
    const int n = (int)matrices->n;
    int most = 1;
    for (int upper = 0; upper < 2; upper++) {
        int count;
        ND_TRY(
            check(matrices->dtype == ND_F32
                      ? cusolverDnSpotrf_bufferSize(handle, fill_mode(upper), n, NULL, n, &count)
                      : cusolverDnDpotrf_bufferSize(handle, fill_mode(upper), n, NULL, n, &count)));
        most = ND_MAX(most, count);
    }
    *bytes = (size_t)nd_round_up(most * (int64_t)nd_dtype_size(matrices->dtype), 256);
    return nd_ok();
}

static nd_status factor_batch(cusolverDnHandle_t handle, const peer_task *task)
{
    const int n = (int)task->matrices.n, batch = (int)task->matrices.batch;
    const cublasFillMode_t fill = fill_mode(task->matrices.upper);
    if (task->matrices.dtype == ND_F32)
        return check(
            cusolverDnSpotrfBatched(handle, fill, n, task->pointers, n, task->info, batch));
    return check(cusolverDnDpotrfBatched(handle, fill, n, task->pointers, n, task->info, batch));
}

static nd_status factor_one(const peer_solver *peer, const peer_task *task, int lane,
                            int64_t matrix)
{
    cusolverDnHandle_t handle = peer->lanes[lane].handle;
    const size_t size = nd_dtype_size(task->matrices.dtype);
    const int n = (int)task->matrices.n, count = (int)(task->workspace_bytes / size);
    const cublasFillMode_t fill = fill_mode(task->matrices.upper);
    void *a = (char *)task->a + matrix * n * n * size;
    void *workspace = (char *)task->workspace + lane * task->workspace_bytes;
    if (task->matrices.dtype == ND_F32)
        return check(
            cusolverDnSpotrf(handle, fill, n, a, n, workspace, count, task->info + matrix));
    return check(cusolverDnDpotrf(handle, fill, n, a, n, workspace, count, task->info + matrix));
}

static nd_status follow(const peer_lane *follower, const peer_lane *leader)
{
    cudaError_t error = cudaEventRecord(leader->reached, nd_cuda_stream(leader->stream));
    if (!error) error = cudaStreamWaitEvent(nd_cuda_stream(follower->stream), leader->reached, 0);
    return nd_cuda_check(error, "ordering two streams");
}

nd_status peer_factor(const peer_solver *peer, const peer_task *task)
{
    if (task->route == PEER_BATCHED) return factor_batch(peer->lanes[0].handle, task);
    const int64_t batch = task->matrices.batch;
    const int lanes = task->route == PEER_PARALLEL ? (int)ND_MIN(batch, PEER_STREAMS) : 1;
    for (int i = 1; i < lanes; i++)
        ND_TRY(follow(&peer->lanes[i], &peer->lanes[0]));
    for (int64_t matrix = 0; matrix < batch; matrix++)
        ND_TRY(factor_one(peer, task, (int)(matrix % lanes), matrix));
    for (int i = 1; i < lanes; i++)
        ND_TRY(follow(&peer->lanes[0], &peer->lanes[i]));
    return nd_ok();
}
