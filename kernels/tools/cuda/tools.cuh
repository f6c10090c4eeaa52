#pragma once

#include "kernels/device/launch.cuh"
#include "kernels/tools/tools.h"

namespace nd::tools
{

nd_status quantiles(nd_stream *stream, const nd_quantiles_task *task);
nd_status histogram(nd_stream *stream, const nd_histogram_task *task);

/* Launches Kernel(arguments..., begin, end) for each share of count items. */
template <auto Kernel, typename... Arguments>
nd_status launch_in_shares(nd_stream *stream, int64_t count, int64_t share, Arguments... arguments)
{
    for (int64_t begin = 0; begin < count; begin += share) {
        const int64_t end = ND_MIN(begin + share, count);
        ND_TRY(launch<Kernel>(stream, strided(stream, end - begin), arguments..., begin, end));
    }
    return nd_ok();
}

/* Looks first, or a tensor full of faults would queue all its threads on one word. */
__device__ inline void note_bad(uint64_t *first_bad, int64_t i)
{
    auto *word = reinterpret_cast<unsigned long long *>(first_bad);
    const auto index = static_cast<unsigned long long>(i);
    if (index < __ldcg(word)) atomicMin(word, index);
}

} // namespace nd::tools
