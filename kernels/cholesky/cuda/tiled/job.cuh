/* What the flow's four computing warps do with one job. Each has a band of the job's row of tiles,
 * and a fifth warp brings them their operands and tells other blocks what they have finished. */
#pragma once

#include "kernels/cholesky/cuda/tiled/order.cuh"
#include "kernels/cholesky/cuda/tiled/rows.cuh"
#include "kernels/cholesky/cuda/tiled/staging.cuh"
#include "kernels/cholesky/cuda/tiled/sums.cuh"

namespace nd::cholesky::flow
{

constexpr int consumers = tile_strips, consumer_threads = consumers * warp_size;
constexpr int threads = consumer_threads + warp_size;

/* The computing warps wait for a job at the first barrier, and for each other at the second. They
 * arrive at the rest when they have written the solved tile, and then each pivot strip. */
constexpr int job_barrier = 1, exchange_barrier = 2, solved_barrier = 3;
constexpr int first_pivots_barrier = solved_barrier + 1;

/* A chunk of the job's row and one of its column, or else a pivot strip. */
using stage = chunk[2];

template <typename Format>
struct job_memory {
    using T = typename Format::real;
    static constexpr int tiles = fuses<Format> ? 2 : 1;

    staged_band<T> bands[tiles][consumers];
    /* The strip just finished, packed. Where other warps read it while its own warp goes on to the
     * next, strips take turns. */
    uint4 finished[tiles][tile_order * Format::row_packets];
    triangle<T> triangles[consumers];
};

template <typename Product>
using ring =
    pipeline<typename Product::copy, stage,
             (Product::flow_bytes - sizeof(job_memory<typename Product::format>)) / sizeof(stage)>;

template <typename Product>
class band_worker
{
    using Format = typename Product::format;
    using T = typename Format::real;
    using scales = typename sums<Format>::scales;
    static constexpr int pitch = strip_pitch<Format>, last = job_memory<Format>::tiles - 1;

    const attempt &task;
    job_memory<Format> &shared;
    ring<Product> &operands;
    const job own;

    const int band = warp_index(), top = own.row * tile_order + band * band_rows;
    /* The upper half of the warp holds the band's rows. The lower half repeats it while solving,
     * and holds the fragment on the diagonal while factoring. */
    const int within = lane() % band_rows, tile_row = band * band_rows + within;
    const bool holds_row = lane() >= band_rows;
    T unscale = 1, remainder = 0, squares = 0; /* of this lane's row */

  public:
    __device__ band_worker(const attempt &task, job_memory<Format> &shared, ring<Product> &operands,
                           job own)
        : task(task), shared(shared), operands(operands), own(own)
    {
    }

    __device__ __forceinline__ void run()
    {
        const bool both = fuses<Format> && own.solves && own.factors;
        const corner first{own.matrix, top, own.column * tile_order};
        const corner second{own.matrix, top, own.row * tile_order};
        sums<Format> sum, diagonal;
        take_up(sum, first, both, diagonal, second);

        gather(sum, both, diagonal);
        /* The row's last job wrote this before the last chunk was fetched. */
        if (own.column > 0 && top < task.n) remainder = __ldcg(kept_remainder());

        if (own.solves && top < task.n)
            solve(sum, both, diagonal);
        else if (own.solves)
            stand_by(both);
        if (both) sum = diagonal;
        if (own.factors) factor(sum);

        __syncwarp();
        if (own.solves) shared.bands[0][band].write(task.factor, task.n, first);
        if (own.factors) shared.bands[last][band].write(task.factor, task.n, second);
    }

  private:
    __device__ T *kept_remainder() const
    {
        return task.remainders_of<T>(own.matrix, own.row) + tile_row;
    }

    /* Starts the sums of the job's tiles. While those are being read, it zeroes the solved tile's
     * counterpart above the diagonal. */
    __device__ __forceinline__ void take_up(sums<Format> &sum, corner first, bool both,
                                            sums<Format> &diagonal, corner second)
    {
        const band_view<T> in_first =
            shared.bands[0][band].start_reading(task.source(), task.n, first);
        band_view<T> in_second = in_first;
        if (both) in_second = shared.bands[last][band].start_reading(task.source(), task.n, second);
        if (Format::scaled || own.column == 0)
            remainder = task.diagonal_of<T>(own.matrix, top + within);
        scales of_first, of_second;
        of_first.fetch(task, first, remainder);
        if (both) of_second.fetch(task, second, remainder);
        if (own.solves)
            staged_band<T>::write_zeros(task.factor, task.n,
                                        {own.matrix, first.left + band * band_rows, second.left});
        if constexpr (Format::scaled) {
            const float scale = row_scale(remainder);
            unscale = undo_scale(scale);
            remainder = remainder * scale * scale;
        }
        ptx::cp_async_wait<0>();
        __syncwarp();
        read_sums(sum, in_first, first, of_first);
        if (both) read_sums(diagonal, in_second, second, of_second);
        __syncwarp(); /* The bands are written next, in another layout. */
    }

    __device__ __forceinline__ void read_sums(sums<Format> &sum, band_view<T> from, corner where,
                                              const scales &by) const
    {
        __builtin_assume(__isShared(from.origin));
        if (task.panel_begin > 0) {
            sum = {};
            sum.template each_in<true>(from, task, where, [](T element, T &x) { x = element; });
            return;
        }
        sum.each_pair([&](int row, int column, T &x, T &y) {
            x = *from.at(row, column);
            y = *from.at(row, column + 1);
        });
        sum.start_from_elements(by);
    }

    /* Adds the products of all the panel's tiles on the left. f64 tensor cores round after each
     * column, and thousands of small terms would vanish in a large sum. So those sums are set aside
     * in shared memory now and then, and start again from zero. */
    __device__ __forceinline__ void gather(sums<Format> &sum, bool both, sums<Format> &diagonal)
    {
        constexpr int run = 16; /* chunks */
        constexpr bool sets_aside = std::is_same_v<T, double>;
        const auto aside = [&](int row, int column) -> pair<T> & {
            return *reinterpret_cast<pair<T> *>(&shared.bands[0][band].at[row][column]);
        };
        const int chunks = (own.column - task.panel_begin) * tile_chunks<Format>;
        for (int done = 0; done < chunks; done++) {
            if (sets_aside && done > 0 && done % run == 0)
                sum.each_pair([&](int row, int column, T &x, T &y) {
                    const pair<T> before = done > run ? aside(row, column) : pair<T>{};
                    aside(row, column) = {before.x + x, before.y + y};
                    x = y = 0;
                });
            operands.template drain<Product::reads_like_copies>([&](const stage &from) {
                Product::accumulate(sum, from[0], from[own.solves]);
                if (both) Product::accumulate(diagonal, from[0], from[0]);
            });
        }
        if (sets_aside && chunks > run)
            sum.each_pair([&](int row, int column, T &x, T &y) {
                const pair<T> before = aside(row, column);
                x += before.x;
                y += before.y;
            });
    }

    __device__ __forceinline__ void solve(sums<Format> &sum, bool both, sums<Format> &diagonal)
    {
        staged_band<T> &staged = shared.bands[0][band];
        uint4 *const tile = task.packed_row<Format>(own.matrix, own.row) +
                            (own.column - task.panel_begin) * tile_chunks<Format> * chunk_packets;
#pragma unroll 1
        for (int strip = 0; strip < tile_strips; strip++) {
            uint4 *const finished = shared.finished[strip & last];
            const uint4 *const own_band = finished + band_offset(band, pitch);
            T *const place = &staged.at[within][strip * strip_width];
            strip_row<Format> row;
            spread(sum, staged, strip);
            __syncwarp();
            row.load(place);
            operands.drain([&](const stage &from) {
                const auto &pivots = *reinterpret_cast<const pivot_strip<Format> *>(from);
                row.substitute(pivots.on_diagonal);
                squares = row.add_squares(squares);
                constexpr int in_chunk = chunk_strips<Format>;
                pack(row, finished,
                     tile + strip / in_chunk * chunk_packets + strip % in_chunk * pitch,
                     chunk_pitch);
                __syncwarp();
                if (strip + 1 < tile_strips) {
                    update_rest(sum, own_band, pivots.rows, strip, tile_strips - 1);
                } else {
                    if (holds_row) *kept_remainder() = remainder - squares;
                    ptx::barrier_arrive(solved_barrier, threads);
                }
            });
            if (holds_row) row.store(place, unscale);
            if (both) {
                ptx::barrier_sync(exchange_barrier, consumer_threads);
                diagonal.add_strip(own_band, finished, pitch, band + 1);
            }
        }
    }

    /* Passes through a solve's stages and barriers, for a warp whose band is past the edge. */
    __device__ __forceinline__ void stand_by(bool both)
    {
        ptx::barrier_arrive(solved_barrier, threads);
#pragma unroll 1
        for (int strip = 0; strip < tile_strips; strip++) {
            operands.template drain<true>([](const stage &) {});
            if (both) ptx::barrier_sync(exchange_barrier, consumer_threads);
        }
    }

    /* Every warp that has rows left factors the fragment on the diagonal for itself. */
    __device__ __forceinline__ void factor(sums<Format> &sum)
    {
        staged_band<T>(&bands)[consumers] = shared.bands[last];
        pivot_strip<Format> *const out = task.pivot_strips<Format>(own.matrix, own.row);
        uint4 *const finished = shared.finished[0];
#pragma unroll 1
        for (int strip = 0; strip < tile_strips; strip++) {
            const int left = strip * strip_width;
            T *const place = &bands[band].at[within][left];
            const bool works = band >= strip && top < task.n;
            strip_row<Format> row{};
            T pivot = 0;
            spread(sum, bands[band], strip);
            __syncwarp();
            if (band == strip && holds_row) settle_diagonal(place[within]);
            ptx::barrier_sync(exchange_barrier, consumer_threads);
            if (works) {
                const T(&on_diagonal)[staged_band<T>::pitch] = bands[strip].at[within];
                row.load(holds_row ? place : &on_diagonal[left]);
                pivot = row.factor(on_diagonal[left + within], task.n - own.row * tile_order - left,
                                   shared.triangles[band]);
                squares = row.add_squares(squares);
                if (band == strip)
                    keep_triangle(out[strip].on_diagonal);
                else
                    pack(row, finished, out[strip].rows, pitch);
            }
            ptx::barrier_arrive(first_pivots_barrier + strip, threads);
            ptx::barrier_sync(exchange_barrier, consumer_threads);
            if (band == strip) row.close(pivot, shared.triangles[band].at[within][within]);
            if (holds_row) row.store(place, unscale);
            if (band > strip)
                update_rest(sum, finished + band_offset(band, pitch), finished, strip, band);
        }
    }

    /* Replaces what the products made of this lane's diagonal element. Tensor cores truncate, so
     * they leave it too large, and its neighbours too, though by less where their terms differ in
     * sign. A pivot is a difference of the two, and log det adds up the bias of every pivot. It is
     * too high if the diagonal keeps all its truncation, and too low if it keeps none. Two thirds
     * does best over dense, low-rank and kernel matrices, and leaves exact sums exact. */
    __device__ __forceinline__ void settle_diagonal(T &element) const
    {
        const T rounded = remainder - squares;
        if constexpr (std::is_same_v<Format, halves<2>>)
            element = fmaf(element - rounded, 2.0f / 3, rounded);
        else
            element = rounded;
    }

    /* Writes the first strip of the sums as the elements that they stand for, and drops it. */
    __device__ __forceinline__ static void spread(sums<Format> &sum, staged_band<T> &to, int strip)
    {
        sum.template each_pair<1>([&](int row, int column, T x, T y) {
            /* -x would make the zeros negative. */
            *reinterpret_cast<pair<T> *>(&to.at[row][strip * strip_width + column]) = {0 - x,
                                                                                       0 - y};
        });
        sum.drop_first_strip();
    }

    /* Applies a finished strip to the later ones, up to the last that matters. `pivots` has that
     * strip of the diagonal tile. */
    __device__ __forceinline__ static void update_rest(sums<Format> &sum, const uint4 *own_band,
                                                       const uint4 *pivots, int strip,
                                                       int last_strip)
    {
        sum.template add_strip<tile_strips - 1>(own_band, pivots + band_offset(strip + 1, pitch),
                                                pitch, last_strip - strip);
    }

    /* Writes the band's rows of a strip twice: for this block, and for the others. */
    __device__ __forceinline__ void pack(const strip_row<Format> &row, uint4 *near, uint4 *far,
                                         int far_pitch) const
    {
        uint4 packets[Format::row_packets];
        Format::pack(packets, row.at);
        near += tile_row / group_rows * pitch;
        far += tile_row / group_rows * far_pitch;
        if (!holds_row) return;
#pragma unroll
        for (int i = 0; i < Format::row_packets; i++) {
            const int place = Format::place(within % group_rows, i);
            near[place] = far[place] = packets[i];
        }
    }

    /* For the warp whose band is on the diagonal: writes its triangle, and judges the pivots. A
     * doubtful one counts as failed, so that a more careful attempt decides. */
    __device__ __forceinline__ void keep_triangle(triangle<T> &kept) const
    {
        const triangle<T> &found = shared.triangles[band];
        const T inverse = found.at[within][within];
#pragma unroll
        for (int i = 0; i < sizeof kept / sizeof(uint4); i += warp_size)
            reinterpret_cast<uint4 *>(&kept)[i + lane()] =
                reinterpret_cast<const uint4 *>(&found)[i + lane()];
        bool bad = isnan(inverse);
        if constexpr (Format::scaled) bad |= inverse >= 1 / Format::doubtful_root;
        const unsigned failures = warp_ballot(bad && top + within < task.n);
        if (failures && lane() == 0) {
            atomicCAS(task.verdicts + own.matrix, 0, top + __ffs(static_cast<int>(failures)));
            task.verdicts[task.batch] = 1;
        }
    }
};

} // namespace nd::cholesky::flow
