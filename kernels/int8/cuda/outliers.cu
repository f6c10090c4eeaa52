/* Lists of outliers: by column, and as triples.
 * Mapping: one block turns counts into places, a thread to a count, and leaves its total on the
 *          device for the next launch. A thread zeroes each code of a listed column. A warp counts
 *          the outliers of a chunk, and later puts them in order by ballot.
 * Traffic: a bit for each column, and a byte for each zeroed code. Triples read x once more, and
 *          again the chunks that hold any.
 * Bound:   launch latency for columns; memory for triples. */
#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{
namespace
{

constexpr int scan_threads = 256;
constexpr int64_t counts_per_scan = int64_t{1} << 17, zeros_per_launch = int64_t{1} << 26;

/* For each of the launch's items, calls place(i, the sum of count(j) over all j below i). A launch
 * past the first goes on from *before. Returns the sum so far. */
template <typename Count, typename Place>
__device__ int64_t scan(int64_t first, int64_t items, const int64_t *before, Count count,
                        Place place)
{
    __shared__ int warp_sums[scan_threads / warp_size];
    int64_t total = first ? *before : 0;
    for (int64_t start = 0; start < items; start += scan_threads) {
        const int64_t i = start + threadIdx.x;
        const int own = i < items ? count(first + i) : 0;
        int through = own;
        for (int step = 1; step < warp_size; step *= 2) {
            const int lower = warp_shuffle_up(through, step);
            if (lane() >= step) through += lower;
        }
        if (lane() == warp_size - 1) warp_sums[threadIdx.x / warp_size] = through;
        __syncthreads();
        int64_t below = through - own;
        for (unsigned warp = 0; warp < ND_COUNT(warp_sums); warp++) {
            if (warp == threadIdx.x / warp_size) below += total;
            total += warp_sums[warp];
        }
        if (i < items) place(first + i, below);
        __syncthreads();
    }
    return total;
}

template <auto Kernel, typename Task>
nd_status launch_scans(nd_stream *stream, const Task &task, int64_t all)
{
    return for_chunks(all, counts_per_scan, [&](int64_t first, int64_t items) {
        return launch<Kernel>(stream, {1, scan_threads}, task, first, items);
    });
}

/* ---- Columns ---- */

__global__ void list_kernel(nd_int8_marked task, int64_t first, int64_t words)
{
    const int64_t total = scan(
        first, words, task.count, [&](int64_t word) { return __popc(task.marks[word]); },
        [&](int64_t word, int64_t at) {
            for (uint32_t bits = task.list ? task.marks[word] : 0; bits; bits &= bits - 1)
                task.list[at++] = 32 * word + __ffs(static_cast<int>(bits)) - 1;
        });
    if (threadIdx.x == 0) *task.count = total;
}

/* The host cuts the launches for a full list. */
__global__ void zero_kernel(nd_int8_marked task, int64_t first, int64_t codes)
{
    const int64_t count = *task.count, end = ND_MIN(first + codes, task.rows * count);
    for (int64_t i = first + grid_index(); i < end; i += grid_stride())
        task.q[i / count * task.columns + task.list[i % count]] = 0;
}

/* ---- Triples ---- */

template <typename T>
__global__ void count_kernel(nd_int8_triples task, int64_t first, int64_t chunks)
{
    if (warp_index() >= chunks) return;
    const int64_t chunk = first + warp_index();
    const T *const x = static_cast<const T *>(task.x.data) + chunk * ND_INT8_CHUNK;
    const int length = nd_int8_chunk_length(&task.x, chunk);
    int count = 0;
    for (int i = lane() * octet_size; i < length; i += warp_size * octet_size) {
        const auto values = octet_of<T>::load(x + i, length - i);
        for (int j = 0; j < octet_size; j++)
            count += nd_int8_is_outlier(static_cast<float>(values[j]), task.x.limit);
    }
    count = warp_add(count);
    if (lane() == 0) task.starts[chunk] = count;
}

__global__ void place_kernel(nd_int8_triples task, int64_t first, int64_t chunks)
{
    int64_t *const last = &task.starts[nd_int8_chunks(task.x.extent)];
    const int64_t total = scan(
        first, chunks, last, [&](int64_t chunk) { return static_cast<int>(task.starts[chunk]); },
        [&](int64_t chunk, int64_t at) { task.starts[chunk] = at; });
    if (threadIdx.x == 0) *last = total;
}

__global__ void fill_kernel(nd_int8_triples task, int64_t first, int64_t chunks)
{
    if (warp_index() >= chunks) return;
    const int64_t chunk = first + warp_index(), start = chunk * ND_INT8_CHUNK;
    const int64_t last = start + nd_int8_chunk_length(&task.x, chunk) - 1,
                  end = task.starts[chunk + 1];
    int64_t at = task.starts[chunk];
    for (int64_t base = start; base <= last && at < end; base += warp_size) {
        const int64_t i = base + lane();
        const float value = i <= last ? nd_load_f32(task.x.dtype, task.x.data, i) : 0;
        const bool outlier = nd_int8_is_outlier(value, task.x.limit);
        const unsigned found = warp_ballot(outlier);
        const int64_t own = at + count_below(found);
        if (outlier && own < end) nd_int8_put_triple(&task, own, i, value);
        at += __popc(found);
    }
    for (at += lane(); at < end; at += warp_size)
        nd_int8_put_triple(&task, at, last, 0);
}

} // namespace

nd_status take_out_columns(nd_stream *stream, const nd_int8_marked *task)
{
    ND_TRY(launch_scans<list_kernel>(stream, *task, nd_ceil_div(task->columns, 32)));
    if (!task->list) return nd_ok();
    /* One wave of blocks at most, since the list is usually short and most would find no work. */
    const int64_t wave = int64_t{1024} * stream->device->processors;
    return for_chunks(task->rows * task->capacity, zeros_per_launch,
                      [&](int64_t first, int64_t codes) {
                          return launch<zero_kernel>(stream, strided(stream, ND_MIN(codes, wave)),
                                                     *task, first, codes);
                      });
}

nd_status count_triples(nd_stream *stream, const nd_int8_triples *task)
{
    const int64_t chunks = nd_int8_chunks(task->x.extent);
    ND_TRY(with_dtype(task->x.dtype, [&](auto element) {
        return launch_warps<count_kernel<decltype(element)>>(stream, chunks, ND_INT8_CHUNK, *task);
    }));
    return launch_scans<place_kernel>(stream, *task, chunks);
}

nd_status fill_triples(nd_stream *stream, const nd_int8_triples *task)
{
    return launch_warps<fill_kernel>(stream, nd_int8_chunks(task->x.extent), ND_INT8_CHUNK, *task);
}

} // namespace nd::int8
