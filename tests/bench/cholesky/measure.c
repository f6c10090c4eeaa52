#include "tests/bench/cholesky/measure.h"

#include <math.h>
#include <stdlib.h>

#include "common/clock.h"
#include "kernels/device/cuda.h"
#include "tests/bench/cholesky/matrices.h"

#define MOST_INPUTS 3
#define MOST_RUNS 25
#define ENOUGH_SECONDS 0.03
#define FLUSH_BYTES (256 * ND_MIB) /* several times any card's L2 cache */

typedef struct {
    nd_stream *stream;
    const peer_solver *peer;
    nd_matrices matrices;
    bool fast;
    size_t bytes, peer_bytes; /* of one input, and of one lane's workspace */
    int input_count;
    void *inputs[MOST_INPUTS], *factor, *info, *pointers, *workspace, *scratch;
    cudaEvent_t start, stop;
} trial;

static nd_status list_matrices(const trial *t)
{
    const size_t batch = (size_t)t->matrices.batch;
    char **list = (char **)malloc(batch * sizeof *list);
    if (!list) return nd_no_host_memory();
    for (size_t i = 0; i < batch; i++)
        list[i] = (char *)t->factor + i * (t->bytes / batch);
    nd_status st = nd_stream_copy(t->stream, t->pointers, (const void *)list, batch * sizeof *list);
    if (!st.code) st = nd_stream_wait(t->stream);
    free((void *)list);
    return st;
}

static nd_status open_trial(trial *t)
{
    nd_device *device = t->stream->device;
    const size_t batch = (size_t)t->matrices.batch, count = batch * t->matrices.n * t->matrices.n;
    t->bytes = count * nd_dtype_size(t->matrices.dtype);
    t->input_count = t->bytes < FLUSH_BYTES ? MOST_INPUTS : 1;
    ND_TRY(peer_workspace(t->peer, &t->matrices, &t->peer_bytes));
    const size_t ours =
        nd_cholesky_cuda.factor_workspace(device, &(nd_factor_task){.matrices = t->matrices});
    const size_t theirs = ND_MIN(batch, PEER_STREAMS) * t->peer_bytes;

    ND_TRY(device->alloc(device, t->bytes, &t->factor));
    ND_TRY(device->alloc(device, batch * sizeof(int32_t), &t->info));
    ND_TRY(device->alloc(device, batch * sizeof(void *), &t->pointers));
    ND_TRY(device->alloc(device, ND_MAX(ours, theirs), &t->workspace));
    ND_TRY(device->alloc(device, ND_MAX(2 * count * sizeof(double), FLUSH_BYTES), &t->scratch));
    for (int i = 0; i < t->input_count; i++) {
        ND_TRY(device->alloc(device, t->bytes, &t->inputs[i]));
        ND_TRY(make_dense(t->stream, &t->matrices, (uint64_t)i, t->inputs[i], t->scratch));
    }
    ND_TRY(nd_cuda_check(cudaEventCreate(&t->start), "making an event"));
    ND_TRY(nd_cuda_check(cudaEventCreate(&t->stop), "making an event"));
    return list_matrices(t);
}

static void close_trial(trial *t)
{
    nd_device *device = t->stream->device;
    nd_stream_wait(t->stream);
    void *const held[] = {t->factor, t->info, t->pointers, t->workspace, t->scratch};
    for (size_t i = 0; i < ND_COUNT(held); i++)
        if (held[i]) device->free(device, held[i]);
    for (int i = 0; i < MOST_INPUTS; i++)
        if (t->inputs[i]) device->free(device, t->inputs[i]);
    if (t->start) cudaEventDestroy(t->start);
    if (t->stop) cudaEventDestroy(t->stop);
}

static nd_status queue_ours(const trial *t, const void *a)
{
    const nd_factor_task task = {
        .matrices = t->matrices, .fast = t->fast, .a = a, .factor = t->factor, .info = t->info};
    return nd_cholesky_cuda.factor(t->stream, &task, t->workspace);
}

/* Runs cuSOLVER's task, or ours if there is none, on an input that is not in the cache. */
static nd_status time_once(const trial *t, const peer_task *theirs, const void *a, double *seconds)
{
    cudaStream_t native = nd_cuda_stream(t->stream);
    ND_TRY(theirs ? nd_stream_copy(t->stream, t->factor, a, t->bytes)
                  : nd_stream_fill(t->stream, t->factor, 0xff, t->bytes));
    ND_TRY(nd_stream_fill(t->stream, t->scratch, 0, FLUSH_BYTES));
    ND_TRY(nd_cuda_check(cudaEventRecord(t->start, native), "starting the clock"));
    ND_TRY(theirs ? peer_factor(t->peer, theirs)
                  : queue_ours(t, a));
    ND_TRY(nd_cuda_check(cudaEventRecord(t->stop, native), "stopping the clock"));
    ND_TRY(nd_stream_wait(t->stream));
    float milliseconds;
    ND_TRY(
        nd_cuda_check(cudaEventElapsedTime(&milliseconds, t->start, t->stop), "reading the clock"));
    *seconds = 1e-3 * milliseconds;
    return nd_ok();
}

static int by_value(const void *left, const void *right)
{
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The median after one run to warm up. Gives up early on a route far slower than to_beat. */
static nd_status time_median(const trial *t, const peer_task *theirs, double to_beat,
                             double *median)
{
    double times[MOST_RUNS], total = 0, quickest = INFINITY;
    ND_TRY(time_once(t, theirs, t->inputs[0], &times[0]));
    size_t runs = 0;
    while (runs < MOST_RUNS && (runs < 3 || total < ENOUGH_SECONDS)) {
        ND_TRY(time_once(t, theirs, t->inputs[(runs + 1) % t->input_count], &times[runs]));
        quickest = fmin(quickest, times[runs]);
        total += times[runs++];
        if (total > ENOUGH_SECONDS && quickest > 1.5 * to_beat) break;
    }
    qsort(times, runs, sizeof *times, by_value);
    *median = times[runs / 2];
    return nd_ok();
}

static nd_status check_factor(const trial *t, const peer_task *theirs, double *residual)
{
    double seconds;
    ND_TRY(time_once(t, theirs, t->inputs[0], &seconds));
    return find_residual(t->stream, theirs ? &theirs->matrices : &t->matrices, t->inputs[0],
                         t->factor, t->scratch, residual);
}

static nd_status measure_peer(const trial *t, comparison *out)
{
    peer_task task = {.matrices = t->matrices,
                      .a = t->factor,
                      .pointers = t->pointers,
                      .info = t->info,
                      .workspace = t->workspace,
                      .workspace_bytes = t->peer_bytes};
    peer_task best = task;
    out->peer.seconds = INFINITY;
    for (int choice = 0; choice < 2 * PEER_ROUTE_COUNT; choice++) {
        task.route = (peer_route)(choice / 2);
        task.matrices.upper = choice % 2 == 0;
        if (!peer_route_suits(task.route, &task.matrices)) continue;
        double seconds;
        ND_TRY(time_median(t, &task, out->peer.seconds, &seconds));
        if (seconds < out->peer.seconds) {
            out->peer.seconds = seconds;
            best = task;
        }
    }
    out->route = best.route;
    return check_factor(t, &best, &out->peer.residual);
}

static nd_status measure_ours(trial *t, bool fast, result *out)
{
    t->fast = fast;
    ND_TRY(time_median(t, NULL, INFINITY, &out->seconds));
    return check_factor(t, NULL, &out->residual);
}

nd_status compare(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                  comparison *out)
{
    trial t = {.stream = stream, .peer = peer, .matrices = *matrices};
    nd_status st = open_trial(&t);
    if (!st.code) st = measure_ours(&t, false, &out->ours);
    out->fast = out->ours;
    if (!st.code && matrices->dtype == ND_F32) st = measure_ours(&t, true, &out->fast);
    if (!st.code) st = measure_peer(&t, out);
    close_trial(&t);
    return st;
}

nd_status time_alone(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                     result *out)
{
    trial t = {.stream = stream, .peer = peer, .matrices = *matrices};
    nd_status st = open_trial(&t);
    if (!st.code) st = measure_ours(&t, false, out);
    close_trial(&t);
    return st;
}

static nd_status find_longest(const trial *busy, const trial *small, double *longest)
{
    ND_TRY(nd_stream_wait(busy->stream));
    *longest = 0;
    for (int round = 0; round < 3; round++) {
        ND_TRY(queue_ours(busy, busy->inputs[0]));
        do {
            const double start = nd_now();
            ND_TRY(queue_ours(small, small->inputs[0]));
            ND_TRY(nd_stream_wait(small->stream));
            *longest = fmax(*longest, nd_now() - start);
        } while (cudaStreamQuery(nd_cuda_stream(busy->stream)) == cudaErrorNotReady);
    }
    return nd_ok();
}

nd_status time_beside(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                      double *longest)
{
    trial busy = {.stream = stream, .peer = peer, .matrices = *matrices};
    /* It takes several launches, and their blocks are too large to slip in beside the others. */
    trial small = {.peer = peer, .matrices = {ND_F32, 4, 512}, .fast = true};
    ND_TRY(stream->device->open_stream(stream->device, &small.stream));
    nd_status st = open_trial(&busy);
    if (!st.code) st = open_trial(&small);
    if (!st.code) st = find_longest(&busy, &small, longest);
    close_trial(&small);
    close_trial(&busy);
    stream->device->close_stream(small.stream);
    return st;
}
