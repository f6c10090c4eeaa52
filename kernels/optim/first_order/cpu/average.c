#include "kernels/common/cpu/arrays.h"
#include "kernels/optim/first_order/cpu/passes.h"

#define NANOSECONDS_PER_TERM 0.4

static void average_chunk(const void *context, int64_t index)
{
    static const float zeros[ND_AVERAGE_CHUNK];
    const nd_average_task *task = context;
    const nd_average_chunk chunk = nd_find_average_chunk(task, index);
    float *restrict sum = chunk.mean + chunk.start;
    float room[ND_AVERAGE_CHUNK];

    for (int i = 0; i < chunk.length; i++)
        sum[i] = ND_EMPTY_SUM;
    for (int worker = 0; worker < task->workers; worker++) {
        const nd_term term = chunk.terms[worker];
        const float *values =
            term.data ? nd_widen(term.dtype, term.data, chunk.start, chunk.length, room) : zeros;
        for (int i = 0; i < chunk.length; i++)
            sum[i] += values[i];
    }
    for (int i = 0; i < chunk.length; i++)
        sum[i] /= (float)task->workers;
}

nd_status nd_average_on_cpu(nd_stream *stream, const nd_average_task *task)
{
    return nd_parallel_for(stream, task->chunks,
                           NANOSECONDS_PER_TERM * ND_AVERAGE_CHUNK * task->workers, average_chunk,
                           task);
}
