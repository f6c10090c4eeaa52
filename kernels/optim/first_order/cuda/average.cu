/* Mapping: a block for each chunk. A lane keeps the sums of its share of eight elements in
 *          registers while it goes through the workers.
 * Traffic: every gradient once, and 4 bytes stored for each element.
 * Bound:   memory. */
#include "kernels/optim/first_order/cuda/share.cuh"

namespace nd::optim
{
namespace
{

static_assert(ND_AVERAGE_CHUNK % ND_STATE_BLOCK == 0);

template <typename Share>
__device__ void average_share(const nd_average_chunk &chunk, int workers, Share mine)
{
    floats sum;
    for (float &value : sum.at)
        value = ND_EMPTY_SUM;
    for (int worker = 0; worker < workers; worker++) {
        const nd_term term = chunk.terms[worker];
        const floats values =
            unpack(term.dtype, term.data ? mine.load_floats(term.dtype, term.data) : packed{});
        for (int i = 0; i < share_size; i++)
            sum.at[i] += values.at[i];
    }
    for (float &value : sum.at)
        value /= static_cast<float>(workers);
    mine.template store<uint32_t>(chunk.mean, pack(ND_F32, sum));
}

__global__ __launch_bounds__(threads) void average_chunks(nd_average_task task)
{
    const nd_average_chunk chunk = nd_find_average_chunk(&task, blockIdx.x);
    for_each_share({nullptr, chunk.start, chunk.length},
                   [&](auto mine) { average_share(chunk, task.workers, mine); });
}

} // namespace

nd_status average(nd_stream *stream, const nd_average_task *task)
{
    return task->chunks ? launch<average_chunks>(stream, block_each(task->chunks), *task) : nd_ok();
}

} // namespace nd::optim
