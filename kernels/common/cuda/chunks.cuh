/* Long work, queued as chunks of a few milliseconds each. Nothing preempts a kernel, so their
 * length bounds another client's wait and the time that cancelling takes. They also keep grids in
 * range. */
#pragma once

#include "kernels/common/cuda/launch.cuh"

namespace nd
{

/* Calls queue(first, count) for consecutive chunks of the items. */
template <typename Queue>
nd_status for_chunks(int64_t items, int64_t chunk, Queue queue)
{
    for (int64_t first = 0; first < items; first += chunk)
        ND_TRY(queue(first, ND_MIN(chunk, items - first)));
    return nd_ok();
}

/* Launches a strided Kernel(arguments..., begin, end) for each chunk. */
template <auto Kernel, typename... Arguments>
nd_status launch_chunks(nd_stream *stream, int64_t items, int64_t chunk, Arguments... arguments)
{
    return for_chunks(items, chunk, [&](int64_t first, int64_t count) {
        return launch<Kernel>(stream, strided(stream, count), arguments..., first, first + count);
    });
}

template <auto Item, typename Task, typename... Arguments>
__global__ void items_kernel(int64_t begin, int64_t end, Task task, Arguments... arguments)
{
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride())
        Item(&task, arguments..., i);
}

/* Calls Item(&task, arguments..., i) on the card for each i below count. Thread t of T takes items
 * t, t+T, t+2T... of a chunk. */
template <auto Item, typename Task, typename... Arguments>
nd_status launch_items(nd_stream *stream, int64_t count, int64_t chunk, const Task &task,
                       Arguments... arguments)
{
    return for_chunks(count, chunk, [&](int64_t first, int64_t length) {
        return launch<items_kernel<Item, Task, Arguments...>>(
            stream, strided(stream, length), first, first + length, task, arguments...);
    });
}

template <auto Item, typename Task>
__global__ void checked_kernel(Task task, uint64_t *first_bad, int64_t begin, int64_t end)
{
    int64_t bad = -1;
    for (int64_t i = begin + grid_index(); i < end; i += grid_stride())
        if (!Item(&task, i) && bad < 0) bad = i;
    if (first_bad && bad >= 0) note_bad(first_bad, bad);
}

/* The same, and lowers first_bad, unless it is null, to the first i for which Item is false. */
template <auto Item, typename Task>
nd_status launch_checked_items(nd_stream *stream, int64_t count, int64_t chunk, const Task &task,
                               uint64_t *first_bad)
{
    return launch_chunks<checked_kernel<Item, Task>>(stream, count, chunk, task, first_bad);
}

/* A grid of one dimension and any length. */
struct long_grid {
    int64_t blocks, blocks_per_launch;
    dim3 threads;
    size_t shared_bytes = 0;
};

/* Launches Kernel(arguments..., first_block) for each chunk of the grid. */
template <auto Kernel, typename... Arguments>
nd_status launch_blocks(nd_stream *stream, long_grid grid, Arguments... arguments)
{
    return for_chunks(grid.blocks, grid.blocks_per_launch, [&](int64_t first, unsigned count) {
        return launch<Kernel>(stream, {count, grid.threads, grid.shared_bytes}, arguments...,
                              first);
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
    return for_chunks(entries, batch_size, [&](int64_t first, int64_t count) {
        for (int64_t i = 0; i < count; previous = &batch[i++])
            batch[i] = entry(first + i, previous);
        /* A copy from pageable memory has read its source by the time it returns. */
        return nd_stream_copy(stream, table + first, batch, count * sizeof *batch);
    });
}

} // namespace nd
