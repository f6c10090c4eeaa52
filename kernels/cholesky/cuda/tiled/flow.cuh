/* The flow, which finishes a panel's tiles in one launch, each as soon as those that it needs are
 * there. This file hands out the jobs and passes their results on; job.cuh has their arithmetic. */
#pragma once

#include "kernels/cholesky/cuda/tiled/job.cuh"

namespace nd::cholesky::flow
{

/* Where the computing warps learn of their next job. */
struct mailbox {
    job next;
    ptx::mbarrier read;

    /* For the whole fifth warp, whose letters take the phases 1, 0, 1... */
    __device__ __forceinline__ void post(job letter, int phase)
    {
        ptx::wait_for_phase(&read, phase);
        if (lane() == 0) next = letter;
        ptx::barrier_arrive(job_barrier, threads);
    }

    __device__ __forceinline__ job collect()
    {
        ptx::barrier_sync(job_barrier, threads);
        const job letter = next.of_first_lane();
        ptx::arrive(&read);
        return letter;
    }
};

/* The fifth warp of a block, which has all its dealings with other blocks. */
template <typename Product>
class courier
{
    using Format = typename Product::format;

    const attempt &task;
    ring<Product> &operands;
    mailbox &jobs;
    int phase = 0; /* of the last job posted */
    job_order<Format> order;
    int *const tickets;

  public:
    __device__ courier(const attempt &task, ring<Product> &operands, mailbox &jobs, piece columns)
        : task(task), operands(operands), jobs(jobs), order(task, columns),
          tickets(task.tickets + columns.begin)
    {
    }

    /* Serves job after job. A ticket is drawn late, since no other block can then take that job. */
    __device__ __forceinline__ void run()
    {
        job own = draw();
        jobs.post(own, phase ^= 1);
        while (own.matrix >= 0) {
            fetch_products(own);
            if (own.solves) fetch_pivots(own);
            own = own.factors ? end_factoring(own) : end_solving(own);
        }
    }

  private:
    /* Both return the next job. They post it after the last barrier of this one, at which a warp
     * could otherwise arrive twice over. Here, it starts without waiting for the slow fence. */
    __device__ __forceinline__ job end_solving(job own)
    {
        const job next = draw();
        ptx::barrier_sync(solved_barrier, threads);
        jobs.post(next, phase ^= 1);
        publish(own, strips_after(own));
        return next;
    }

    /* Here, the chain comes first. */
    __device__ __forceinline__ job end_factoring(job own)
    {
#pragma unroll 1
        for (int strips = own.solves ? 0 : 1; strips <= tile_strips; strips++) {
            ptx::barrier_sync(solved_barrier + strips, threads);
            publish(own, tile_strips * own.row + strips);
        }
        const job next = draw();
        jobs.post(next, phase ^= 1);
        return next;
    }

    __device__ static int strips_after(job done)
    {
        return tile_strips * ((done.factors ? done.row : done.column) + 1);
    }

    __device__ static bool has_failed(const int32_t *verdict)
    {
        return *static_cast<const volatile int32_t *>(verdict);
    }

    __device__ __forceinline__ job draw()
    {
        return (lane() == 0 ? draw_alone() : job{}).of_first_lane();
    }

    /* Draws tickets until one is for a job that needs doing. */
    __device__ __forceinline__ job draw_alone()
    {
        for (;;) {
            const int ticket = atomicAdd(tickets, 1);
            const bool any_failed = has_failed(task.verdicts + task.batch);
            const job found = order.find(ticket);
            if (found.matrix < 0) return found;
            if (!task.is_wanted(found.matrix)) continue;
            if (!any_failed || !has_failed(task.verdicts + found.matrix)) return found;
            /* The job is of no use, but others may be waiting for it. */
            ptx::raise_and_release(task.progress_of(found.matrix, found.row), strips_after(found));
        }
    }

    /* Waits until two rows have both finished so many strips, and returns how many they have. Those
     * whose turn is far off look seldom, to leave the counters to the ones that the chain needs. */
    __device__ __forceinline__ int await(int matrix, int row, int other_row, int strips,
                                         bool urgent) const
    {
        const int *const counter = task.progress_of(matrix, lane() % 2 ? row : other_row);
        for (;;) {
            const int seen = warp_min(ptx::load_acquire(counter));
            if (seen >= strips) {
                Product::copy::fence_global();
                return seen;
            }
            if (!urgent) __nanosleep(500);
        }
    }

    __device__ __forceinline__ void fetch_products(job own) const
    {
        const uint4 *left = task.packed_row<Format>(own.matrix, own.row);
        const uint4 *right = task.packed_row<Format>(own.matrix, own.column);
        const int rows = min(tile_order, task.n - own.row * tile_order);
        const int left_packets = band_offset((rows + band_rows - 1) / band_rows, chunk_pitch);
        for (int k = task.panel_begin, ready = 0; k < own.column; k++) {
            const int strips = tile_strips * (k + 1);
            if (ready < strips)
                ready = await(own.matrix, own.row, own.column, strips, k + 1 == own.column);
            for (int i = 0; i < tile_chunks<Format>;
                 i++, left += chunk_packets, right += chunk_packets)
                operands.fill([&](stage &to, auto copy) {
                    copy(to[0], left, left_packets);
                    if (own.solves) copy(to[1], right, chunk_packets);
                });
        }
    }

    __device__ __forceinline__ void fetch_pivots(job own) const
    {
        constexpr int packets = sizeof(pivot_strip<Format>) / sizeof(uint4);
        const pivot_strip<Format> *const from = task.pivot_strips<Format>(own.matrix, own.column);
        for (int strip = 0, ready = 0; strip < tile_strips; strip++) {
            const int strips = tile_strips * own.column + strip + 1;
            if (ready < strips) ready = await(own.matrix, own.column, own.column, strips, true);
            const int unused = band_offset(strip + 1, strip_pitch<Format>);
            operands.fill([&](stage &to, auto copy) {
                copy(to[0] + unused, from[strip].rows + unused, packets - unused);
            });
        }
    }

    /* Never lowers the count, which the jobs of a failed matrix raise in any order. */
    __device__ __forceinline__ void publish(job own, int strips) const
    {
        if (lane() == 0) ptx::raise_and_release(task.progress_of(own.matrix, own.row), strips);
    }
};

template <typename Product>
struct block_memory {
    typename ring<Product>::memory operands;
    job_memory<typename Product::format> work;
    mailbox jobs;
};

/* Mapping: blocks draw jobs until there are none. A job's sums take in the tiles to their left as
 *          those appear, which is all the look-ahead there is. Then it solves its tile a strip at a
 *          time, close behind the block that is factoring the diagonal tile above.
 * Traffic: a triangle of A is read and the square written, once. Packed tiles are written once,
 *          and read two for each product.
 * Bound:   with few tiles a column, the chain from each diagonal tile to the next: 64 roots, and
 *          one hand-over through L2. With many, reading packed tiles.
 * Order:   a tile's sums run left to right whenever they happen, so timing changes no bit. */
template <typename Product>
__global__ void __launch_bounds__(threads, 2)
    flow_kernel(const __grid_constant__ attempt task, piece columns)
{
    if (!task.is_wanted(task.batch)) return;
    auto &shared = *dynamic_shared<block_memory<Product>>();
    if (threadIdx.x == 0) ptx::initialize(&shared.jobs.read, consumer_threads);
    ring<Product> operands(shared.operands, consumers);
    if (warp_index() == consumers)
        return courier<Product>(task, operands, shared.jobs, columns).run();
    for (;;) {
        const job next = shared.jobs.collect();
        if (next.matrix < 0) return;
        band_worker<Product>(task, shared.work, operands, next).run();
    }
}

template <typename Product>
nd_status run(nd_stream *stream, const attempt &task, piece columns)
{
    const int jobs = job_order<typename Product::format>(task, columns).count();
    const int most = stream->device->processors * (columns.crowded ? 2 : 1);
    const launch_shape shape{static_cast<unsigned>(std::min(jobs, most)), threads,
                             sizeof(block_memory<Product>)};
    return launch<flow_kernel<Product>, Product::capability>(stream, shape, task, columns);
}

} // namespace nd::cholesky::flow
