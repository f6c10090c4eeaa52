/* Long work, queued as short pieces. */
#pragma once

#include "kernels/common/cuda/launch.cuh"

namespace nd
{

/* Calls queue(first, count) for consecutive shares of the items. */
template <typename Queue>
nd_status in_shares(int64_t items, int64_t share, Queue queue)
{
    for (int64_t first = 0; first < items; first += share)
        ND_TRY(queue(first, ND_MIN(share, items - first)));
    return nd_ok();
}

/* Launches a strided Kernel(arguments..., begin, end) for each share. */
template <auto Kernel, typename... Arguments>
nd_status launch_in_shares(nd_stream *stream, int64_t items, int64_t share, Arguments... arguments)
{
    return in_shares(items, share, [&](int64_t first, int64_t count) {
        return launch<Kernel>(stream, strided(stream, count), arguments..., first, first + count);
    });
}

/* Fills a table on the device with entry(i, previous), where the first has no previous entry.
 * It goes through the stack, so that nothing is allocated. */
template <typename Entry, typename Make>
nd_status send_table(nd_stream *stream, Entry *table, int64_t entries, Make entry)
{
    constexpr int64_t batch_size = 512;
    Entry batch[batch_size];
    const Entry *previous = nullptr;
    return in_shares(entries, batch_size, [&](int64_t first, int64_t count) {
        for (int64_t i = 0; i < count; previous = &batch[i++])
            batch[i] = entry(first + i, previous);
        /* A copy from pageable memory has read its source by the time it returns. */
        return nd_stream_copy(stream, table + first, batch, count * sizeof *batch);
    });
}

} // namespace nd
