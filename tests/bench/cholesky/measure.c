#include "tests/bench/cholesky/measure.h"

#include <math.h>
#include <stdlib.h>

#include "common/clock.h"
#include "kernels/device/cuda.h"
#include "tests/bench/cholesky/matrices.h"

#define MOST_INPUTS 3
#define MOST_RUNS 25
#define MOST_SIDES 3
#define ENOUGH_SECONDS 0.03
#define FLUSH_BYTES (256 * ND_MIB) /* several times any card's L2 cache */

typedef struct {
    nd_stream *stream;
    const peer_solver *peer;
    nd_matrices matrices;
    size_t bytes, peer_bytes; /* of one input, and of one lane's workspace */
    int input_count;
    void *inputs[MOST_INPUTS], *factor, *info, *pointers, *workspace, *scratch;
    cudaEvent_t start, stop;
} trial;

/* One side of a comparison: cuSOLVER's task, or ours if there is none. */
typedef struct {
    result *out;
    const peer_task *theirs;
    bool fast;
} side;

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

static nd_status queue_ours(const trial *t, bool fast, const void *a)
{
    const nd_factor_task task = {
        .matrices = t->matrices, .fast = fast, .a = a, .factor = t->factor, .info = t->info};
    return nd_cholesky_cuda.factor(t->stream, &task, t->workspace);
}

/* Runs one side on an input that is not in the cache. */
static nd_status time_once(const trial *t, side who, const void *a, double *seconds)
{
    const peer_task *theirs = who.theirs;
    cudaStream_t native = nd_cuda_stream(t->stream);
    ND_TRY(theirs ? nd_stream_copy(t->stream, t->factor, a, t->bytes)
                  : nd_stream_fill(t->stream, t->factor, 0xff, t->bytes));
    ND_TRY(nd_stream_fill(t->stream, t->scratch, 0, FLUSH_BYTES));
    ND_TRY(nd_cuda_check(cudaEventRecord(t->start, native), "starting the clock"));
    ND_TRY(theirs ? peer_factor(t->peer, theirs) : queue_ours(t, who.fast, a));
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

static nd_status check_factor(const trial *t, side who)
{
    double seconds;
    ND_TRY(time_once(t, who, t->inputs[0], &seconds));
    return find_residual(t->stream, who.theirs ? &who.theirs->matrices : &t->matrices, t->inputs[0],
                         t->factor, t->scratch, &who.out->residual);
}

/* Medians, of at least so many runs. The sides take turns, as a card's clock follows its load. */
static nd_status time_in_turns(const trial *t, const side *sides, size_t count, size_t least)
{
    double times[MOST_SIDES][MOST_RUNS], total = 0;
    size_t runs = 0;
    for (; runs < MOST_RUNS && (runs < least || total < ENOUGH_SECONDS); runs++) {
        for (size_t i = 0; i < count; i++) {
            ND_TRY(time_once(t, sides[i], t->inputs[runs % t->input_count], &times[i][runs]));
            total += times[i][runs] / (double)count;
        }
    }
    for (size_t i = 0; i < count; i++) {
        qsort(times[i], runs, sizeof times[i][0], by_value);
        sides[i].out->seconds = times[i][runs / 2];
    }
    return nd_ok();
}

/* The checks come last, since their products are so heavy that the card slows down afterwards. */
static nd_status measure(const trial *t, const side *sides, size_t count)
{
    for (size_t i = 0; i < count; i++) /* to warm up */
        ND_TRY(time_once(t, sides[i], t->inputs[0], &sides[i].out->seconds));
    ND_TRY(time_in_turns(t, sides, count, 7));
    for (size_t i = 0; i < count; i++)
        ND_TRY(check_factor(t, sides[i]));
    return nd_ok();
}

static nd_status find_best_route(const trial *t, peer_task *best)
{
    peer_task task = {.matrices = t->matrices,
                      .a = t->factor,
                      .pointers = t->pointers,
                      .info = t->info,
                      .workspace = t->workspace,
                      .workspace_bytes = t->peer_bytes};
    *best = task;
    double quickest = INFINITY;
    for (int choice = 0; choice < 2 * PEER_ROUTE_COUNT; choice++) {
        task.route = (peer_route)(choice / 2);
        task.matrices.upper = choice % 2 == 0;
        if (!peer_route_suits(task.route, &task.matrices)) continue;
        result found;
        const side theirs = {&found, &task};
        ND_TRY(time_once(t, theirs, t->inputs[0], &found.seconds)); /* to warm up */
        ND_TRY(time_in_turns(t, &theirs, 1, 1));
        if (found.seconds < quickest) {
            quickest = found.seconds;
            *best = task;
        }
    }
    return nd_ok();
}

nd_status compare(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                  comparison *out)
{
    trial t = {.stream = stream, .peer = peer, .matrices = *matrices};
    peer_task best = {0};
    const side sides[MOST_SIDES] = {{&out->ours}, {&out->peer, &best}, {&out->fast, .fast = true}};
    const bool has_fast = matrices->dtype == ND_F32;
    nd_status st = open_trial(&t);
    if (!st.code) st = find_best_route(&t, &best);
    if (!st.code) st = measure(&t, sides, has_fast ? 3 : 2);
    if (!st.code && !has_fast) out->fast = out->ours;
    out->route = best.route;
    close_trial(&t);
    return st;
}

nd_status time_alone(nd_stream *stream, const peer_solver *peer, const nd_matrices *matrices,
                     result *out)
{
    trial t = {.stream = stream, .peer = peer, .matrices = *matrices};
    nd_status st = open_trial(&t);
    if (!st.code) st = measure(&t, &(side){out}, 1);
    close_trial(&t);
    return st;
}

static nd_status find_longest(const trial *busy, const trial *small, double *longest)
{
    ND_TRY(nd_stream_wait(busy->stream));
    *longest = 0;
    for (int round = 0; round < 3; round++) {
        ND_TRY(queue_ours(busy, false, busy->inputs[0]));
        do {
            const double start = nd_now();
            ND_TRY(queue_ours(small, true, small->inputs[0]));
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
    trial small = {.peer = peer, .matrices = {ND_F32, 4, 512}};
    ND_TRY(stream->device->open_stream(stream->device, &small.stream));
    nd_status st = open_trial(&busy);
    if (!st.code) st = open_trial(&small);
    if (!st.code) st = find_longest(&busy, &small, longest);
    close_trial(&small);
    close_trial(&busy);
    stream->device->close_stream(small.stream);
    return st;
}
