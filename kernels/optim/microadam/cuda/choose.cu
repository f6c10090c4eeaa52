/* Writes the window's new row.
 * Mapping: a team for each top-k block of each tensor (sparse/cuda/largest.cuh).
 * Traffic: a bf16 gradient and its codes are 2.5 bytes an element; a twelfth is read again.
 * Bound:   instructions, half of them for the two searches. */
#include "kernels/optim/microadam/cuda/passes.cuh"
#include "kernels/sparse/cuda/largest.cuh"

namespace nd::microadam
{
namespace
{

struct topk_block {
    int lead;
    sums all;

    __device__ topk_block(const nd_microadam_record &record, nd_grad_factors factors, int64_t start)
        : lead(static_cast<int>(start % octet_size)), all(record, factors, start - lead)
    {
    }

    __device__ float at(int i) const
    {
        return all.at(lead + i);
    }

    __device__ octet eight(int i) const
    {
        return all.load(lead + i, octet_size);
    }
};

/* A fourth block on each multiprocessor hides more latency than its few spills cost. */
template <typename Team>
__global__ void __launch_bounds__(team_threads, 4)
    choose_kernel(nd_microadam_plan plan, int room_words, int64_t first_block)
{
    const int64_t piece = Team::number(first_block);
    if (piece >= plan.pieces[ND_BY_TOPK_BLOCK] || plan.verdict->refused) return;
    const nd_microadam_record &record = *nd_owner_of(&plan, ND_BY_TOPK_BLOCK, piece);
    const nd_span span = nd_span_in(&record, piece);
    const topk_block block(record, plan.verdict->factors, span.start);
    block.all.prefetch(span.length, Team::rank(), Team::size);
    find_largest<Team>(block, span.length, span.kept, room_words, record.indices + span.first_entry,
                       [&](int entry, float value) {
                           record.values[span.first_entry + entry] = nd_bf16_from_f32(value);
                       });
}

} // namespace

nd_status choose(nd_stream *stream, const nd_microadam_plan &plan)
{
    return launch_searches<choose_kernel<warp_team>, choose_kernel<block_team>>(
        stream, plan.largest, plan.pieces[ND_BY_TOPK_BLOCK], plan);
}

} // namespace nd::microadam
