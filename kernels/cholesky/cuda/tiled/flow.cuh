/* The flow, which finishes a panel's tiles in one launch, each as soon as those that it needs are
 * there. This file hands out the jobs and passes their results on; job.cuh has their arithmetic. */
#pragma once

#include "kernels/cholesky/cuda/tiled/job.cuh"

namespace nd::cholesky::flow
{

/* A launch's jobs, in an order in which each needs only earlier ones. So whoever waits, waits for a
 * block that is running. A round has every matrix's jobs for the next diagonal tile and the one on its left, which the chain
 * is waiting for, and then each matrix's other tiles of one column, which share a row in L2. */
template <bool Fuses>
class job_order
{
    const attempt &task;
    const int begin, end;
    int column = begin - 1, passed = 0; /* the round in hand, and the jobs before it */

    __host__ __device__ bool has_left() const
    {
        return column >= task.panel_begin;
    }

    __host__ __device__ int chain_jobs() const
    {
        return column + 1 == end ? 0 : !Fuses && has_left() ? 2 * task.batch : task.batch;
    }

    __host__ __device__ int first_row() const
    {
        return column + (column + 1 < task.panel_end ? 2 : 1);
    }

    __host__ __device__ int height() const
    {
        return column < begin ? 0 : task.tiles - first_row();
    }

  public:
    __host__ __device__ job_order(const attempt &task, int begin, int end)
        : task(task), begin(begin), end(end)
    {
    }

    /* Tickets must rise from call to call. */
    __host__ __device__ job find(int ticket)
    {
        for (; column < end; column++) {
            const int within = ticket - passed, below = within - chain_jobs(), next = column + 1;
            if (below < -task.batch) return {within, next, column, true, false};
            if (below < 0 && Fuses && has_left()) return {within, next, column, true, true};
            if (below < 0) return {below + task.batch, next, next, false, true};
            if (below < task.batch * height())
                return {below / height(), first_row() + below % height(), column, true, false};
            passed += chain_jobs() + task.batch * height();
        }
        return {-1};
    }

    int count()
    {
        find(INT_MAX);
        return passed;
    }
};

/* The fifth warp of a block, which has all its dealings with other blocks. */
template <typename Product>
class courier
{
    using Format = typename Product::format;

    const attempt &task;
    ring<Product> &operands;
    job_order<fuses<Format>> order;
    int *const tickets;

  public:
    __device__ courier(const attempt &task, ring<Product> &operands, int begin, int end)
        : task(task), operands(operands), order(task, begin, end), tickets(task.tickets + begin)
    {
    }

    __device__ __forceinline__ job first_job()
    {
        return redeem(draw());
    }

    /* Returns the block's next job. Its ticket is drawn late, since no other block can then take
     * that job, but early enough to hide the wait for it. */
    __device__ __forceinline__ job serve(job own)
    {
        fetch_products(own);
        if (own.solves) fetch_pivots(own);
        if (own.factors) {
            if (own.solves) publish(own, solved_barrier, tile_strips * own.row);
            for (int strip = 0; strip + 1 < tile_strips; strip++)
                publish(own, first_pivots_barrier + strip, tile_strips * own.row + strip + 1);
        }
        const ticket next = draw();
        publish(own, own.factors ? first_pivots_barrier + tile_strips - 1 : solved_barrier,
                strips_after(own));
        return redeem(next);
    }

  private:
    struct ticket {
        int number, any_failed; /* in the first lane */
    };

    __device__ static int strips_after(job done)
    {
        return tile_strips * ((done.factors ? done.row : done.column) + 1);
    }

    __device__ static bool has_failed(const int32_t *verdict)
    {
        return *static_cast<const volatile int32_t *>(verdict);
    }

    __device__ __forceinline__ ticket draw() const
    {
        if (lane() != 0) return {};
        return {atomicAdd(tickets, 1), *static_cast<const volatile int32_t *>(task.verdicts + task.batch)};
    }

    /* Draws again until a ticket is for a job that needs doing. Only the first lane gets that. */
    __device__ __forceinline__ job redeem(ticket drawn)
    {
        if (lane() != 0) return {};
        for (;; drawn = draw()) {
            const job found = order.find(drawn.number);
            if (found.matrix < 0) return found;
            if (!task.is_wanted(found.matrix)) continue;
            if (!drawn.any_failed || !has_failed(task.verdicts + found.matrix)) return found;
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
            for (int i = 0; i < tile_chunks<Format>; i++, left += chunk_packets, right += chunk_packets)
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
    __device__ __forceinline__ void publish(job own, int barrier, int strips) const
    {
        ptx::barrier_sync(barrier, threads);
        if (lane() == 0) ptx::raise_and_release(task.progress_of(own.matrix, own.row), strips);
    }
};

template <typename Product>
struct block_memory {
    typename ring<Product>::memory operands;
    job_memory<typename Product::format> work;
    job jobs[2]; /* which take turns */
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
__global__ void __launch_bounds__(threads, most_flow_blocks)
    flow_kernel(const __grid_constant__ attempt task, int begin, int end)
{
    if (!task.is_wanted(task.batch)) return;
    auto &shared = *dynamic_shared<block_memory<Product>>();
    ring<Product> operands(shared.operands, consumers);
    if (warp_index() == consumers) {
        courier<Product> own(task, operands, begin, end);
        job next = own.first_job();
        for (int turn = 0;; turn ^= 1) {
            if (lane() == 0) shared.jobs[turn] = next;
            ptx::barrier_sync(0, threads);
            if (shared.jobs[turn].matrix < 0) return;
            next = own.serve(shared.jobs[turn]);
        }
    }
    for (int turn = 0;; turn ^= 1) {
        ptx::barrier_sync(0, threads);
        if (shared.jobs[turn].matrix < 0) return;
        band_worker<Product>(task, shared.work, operands, shared.jobs[turn]).run();
    }
}

template <typename Product>
nd_status run(nd_stream *stream, const attempt &task, int begin, int end, int per_processor)
{
    const int jobs = job_order<fuses<typename Product::format>>(task, begin, end).count();
    const auto blocks = static_cast<unsigned>(std::min(jobs, stream->device->processors * per_processor));
    return launch<flow_kernel<Product>, Product::capability>(
        stream, {blocks, threads, sizeof(block_memory<Product>)}, task, begin, end);
}

} // namespace nd::cholesky::flow
