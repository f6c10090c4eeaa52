/* What the flow's four computing warps do with one job. Each has a band of the job's row of tiles,
 * and a fifth warp brings them their operands and tells other blocks what they have finished. */
#pragma once
#include <stdio.h>

#include "kernels/cholesky/cuda/tiled/rows.cuh"
#include "kernels/cholesky/cuda/tiled/sums.cuh"

namespace nd::cholesky::flow
{

constexpr int consumers = tile_strips, consumer_threads = consumers * warp_size;
constexpr int threads = consumer_threads + warp_size;

/* A job solves one tile below the diagonal. If that is the last such tile of its row, and the panel
 * goes on, the job also factors the diagonal tile beside it, which saves the chain a hand-over from
 * block to block. The first diagonal tile of a panel has a job with nothing to solve. */
struct job {
    int matrix, row, column; /* of the tile to solve; matrix is -1 when there are no more */
    bool solves, factors;
};

/* The computing warps meet at the first barrier. They arrive at the others when they have written
 * the solved tile, and then each pivot strip. */
constexpr int exchange_barrier = 1, solved_barrier = 2, first_pivots_barrier = 3;

/* A chunk of the job's row and one of its column, or else a pivot strip. */
using stage = chunk[2];

#ifndef ND_STAGES
#define ND_STAGES 5
#endif
#ifndef ND_BLOCKS64
#define ND_BLOCKS64 1
#endif
#ifndef ND_BLOCKS
#define ND_BLOCKS 2
#endif
template <typename Product>
using ring =
    pipeline<typename Product::copy, stage, sizeof(typename Product::format::real) == 4 ? ND_STAGES : 4>;

#ifdef ND_STAMPS
#define STAMP(i) if (lane() == 0) shared.stamps[band][i] = clock64()
#else
#define STAMP(i)
#endif

template <typename Product>
struct block_memory {
    using Format = typename Product::format;
    using T = typename Format::real;

    typename ring<Product>::memory operands;
    /* The strip in hand, on its way from fragments to rows and from rows to the factor. The padding
     * lets each lane read packets of its own row without bank conflicts. */
    alignas(16) T scratch[tile_order][strip_width + packet<T>::width];
    /* The strip just finished, packed. Strips take turns, so one barrier a strip is enough. */
    uint4 finished[2][tile_order * Format::row_packets];
    job jobs[2]; /* which take turns too */
#ifdef ND_STAMPS
    long long stamps[4][48];
#endif
};

template <typename Product>
class band_worker
{
    using Format = typename Product::format;
    using T = typename Format::real;
    static constexpr int pitch = strip_pitch<Format>;

    const attempt &task;
    block_memory<Product> &shared;
    ring<Product> &operands;
    const job own;

    const int band = warp_index(), top = own.row * tile_order + band * band_rows;
    /* The upper half of the warp holds the band's rows. The lower half repeats it while solving,
     * and holds the fragment on the diagonal while factoring. */
    const int within = lane() % band_rows, tile_row = band * band_rows + within;
    const bool holds_row = lane() >= band_rows;
    T unscale = 1, remainder = 0, squares = 0; /* of this lane's row */

  public:
    __device__ band_worker(const attempt &task, block_memory<Product> &shared,
                           ring<Product> &operands, job own)
        : task(task), shared(shared), operands(operands), own(own)
    {
    }

    __device__ __forceinline__ void run()
    {
        STAMP(0);
        sums<Format> below, diagonal;
        if (Format::scaled || own.column <= 0)
            remainder = task.diagonal_of<T>(own.matrix, top + within);
        if (own.solves) {
            clear_mirror_image();
            below.load(task, {own.matrix, top, own.column * tile_order});
        }
        if (own.factors) diagonal.load(task, {own.matrix, top, own.row * tile_order});
        if constexpr (Format::scaled) {
            const float scale = row_scale(remainder);
            unscale = undo_scale(scale);
            remainder = remainder * scale * scale;
        }
        STAMP(1);

        for (int left = (own.column - task.panel_begin) * tile_chunks<Format>; left > 0; left--)
            operands.drain([&](const stage &from) {
                Product::accumulate(below, from[0], from[1]);
                if (own.factors) Product::accumulate(diagonal, from[0], from[0]);
            });
        /* The row's last job wrote this before the last chunk was fetched. */
        T *const kept = task.remainders_of<T>(own.matrix, own.row) + tile_row;
        if (own.column > 0) remainder = __ldcg(kept);
        STAMP(2);

        if (own.solves) solve(below, diagonal, kept);
        if (own.factors) factor(diagonal);
#ifdef ND_STAMPS
        if (own.matrix == 0 && lane() == 0 && band == 3 && own.row == ND_STAMPS && own.column >= own.row - 2) {
            const long long *s = shared.stamps[band];
            printf("STAMP %d %d size %d: load %d gather %d |", own.row, own.column, Format::row_packets, int(s[1]-s[0]), int(s[2]-s[1]));
            for (int i = 3; i < (own.factors ? 39 : 19); i += 4)
                printf(" %d %d %d %d |", int(s[i]-s[i-1]), int(s[i+1]-s[i]), int(s[i+2]-s[i+1]), int(s[i+3]-s[i+2]));
            printf("\n");
        }
#endif
    }

  private:
    __device__ __forceinline__ void solve(sums<Format> &below, sums<Format> &diagonal, T *kept)
    {
        uint4 *const tile = task.packed_row<Format>(own.matrix, own.row) +
                            (own.column - task.panel_begin) * tile_chunks<Format> * chunk_packets;
#pragma unroll 1
        for (int strip = 0; strip < tile_strips; strip++) {
            uint4 *const finished = shared.finished[strip % 2];
            const uint4 *const own_band = finished + band_offset(band, pitch);
            strip_row<Format> row;
            spread(below, false);
            __syncwarp();
            row.load(shared.scratch[tile_row]);
            operands.drain([&](const stage &from) {
                STAMP(3 + 4 * strip);
                const auto &pivots = *reinterpret_cast<const pivot_strip<Format> *>(from);
                row.substitute(pivots.triangle);
                squares = row.add_squares(squares);
                constexpr int in_chunk = chunk_strips<Format>;
                if (holds_row)
                    pack(row, finished, tile + strip / in_chunk * chunk_packets + strip % in_chunk * pitch,
                         chunk_pitch);
                __syncwarp();
                STAMP(4 + 4 * strip);
                if (strip + 1 < tile_strips) {
                    update_rest(below, own_band, pivots.rows, strip);
                } else {
                    if (holds_row) *kept = remainder - squares;
                    ptx::barrier_arrive(solved_barrier, threads);
                }
            });
            if (own.factors) {
                ptx::barrier_sync(exchange_barrier, consumer_threads);
                diagonal.add_strip(own_band, finished, pitch, band + 1);
            }
            STAMP(5 + 4 * strip);
            if (holds_row) row.store(shared.scratch[tile_row], unscale);
            write_out(own.column * tile_order + strip * strip_width);
            STAMP(6 + 4 * strip);
        }
    }

    /* Every warp that has rows left factors the fragment on the diagonal for itself. */
    __device__ __forceinline__ void factor(sums<Format> &diagonal)
    {
        const int first = own.row * tile_order;
        pivot_strip<Format> *const out = task.pivot_strips<Format>(own.matrix, own.row);
        uint4 *const finished = shared.finished[0];
#pragma unroll 1
        for (int strip = 0; strip < tile_strips; strip++) {
            const int left = first + strip * strip_width;
            strip_row<Format> row;
            typename strip_row<Format>::pivot pivot;
            const bool works = band >= strip && top < task.n;
            if (works) spread(diagonal, band == strip);
            ptx::barrier_sync(exchange_barrier, consumer_threads);
            STAMP(19 + 4 * strip);
            if (works) {
                row.load(shared.scratch[holds_row ? tile_row : strip * band_rows + within]);
                pivot = row.factor();
                squares = row.add_squares(squares);
                if (band == strip)
                    keep_triangle(row, pivot, out[strip].triangle);
                else if (holds_row)
                    pack(row, finished, out[strip].rows, pitch);
            }
            STAMP(20 + 4 * strip);
            ptx::barrier_arrive(first_pivots_barrier + strip, threads);
            ptx::barrier_sync(exchange_barrier, consumer_threads);
            if (works && band > strip)
                update_rest(diagonal, finished + band_offset(band, pitch), finished, strip);
            STAMP(21 + 4 * strip);
            if (works && holds_row) {
                row.store(shared.scratch[tile_row], unscale);
                if (band == strip)
                    shared.scratch[tile_row][within] = root(pivot.value, pivot.inverse_root) * unscale;
            }
            write_out(left);
            STAMP(22 + 4 * strip);
        }
        STAMP(35);STAMP(36);STAMP(37);STAMP(38);
    }

    /* Puts the first strip of the sums in the band's rows of the scratch, as the elements that they
     * stand for. On the diagonal, the remainders take their place. */
    __device__ __forceinline__ void spread(const sums<Format> &sum, bool on_diagonal) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const T *const pair = &sum.at[0][i / 2][i % 2 * 2];
            T *const to = &shared.scratch[band * band_rows + lane() / 4 + group_rows * (i % 2)]
                                         [8 * (i / 2) + lane() % 4 * 2];
            /* -sum would make the zeros negative. */
            *reinterpret_cast<typename sums<Format>::pair *>(to) = {0 - pair[0], 0 - pair[1]};
        }
        if (!on_diagonal) return;
        __syncwarp();
        if (holds_row) shared.scratch[tile_row][within] = remainder - squares;
    }

    /* Applies a finished strip to the later ones. `pivots` has that strip of the diagonal tile. */
    __device__ __forceinline__ static void update_rest(sums<Format> &sum, const uint4 *own_band,
                                                       const uint4 *pivots, int strip)
    {
        sum.drop_first_strip();
        sum.template add_strip<tile_strips - 1>(own_band, pivots + band_offset(strip + 1, pitch),
                                                pitch, tile_strips - 1 - strip);
    }

    /* Writes this lane's row of a strip twice: for this block, and for the others. */
    __device__ __forceinline__ void pack(const strip_row<Format> &row, uint4 *near, uint4 *far,
                                         int far_pitch) const
    {
        uint4 packets[Format::row_packets];
        Format::pack(packets, row.at);
#pragma unroll
        for (int i = 0; i < Format::row_packets; i++) {
            const int group = tile_row / group_rows, place = Format::place(within % group_rows, i);
            near[group * pitch + place] = packets[i];
            if (top < task.n) far[group * far_pitch + place] = packets[i];
        }
    }

    /* For the warp whose band is on the diagonal: writes the triangle, and judges its pivots. A
     * doubtful one counts as failed, so that a more careful attempt decides. */
    __device__ __forceinline__ void keep_triangle(const strip_row<Format> &row,
                                                  typename strip_row<Format>::pivot pivot,
                                                  T (&triangle)[strip_width][strip_width]) const
    {
        if (holds_row) {
#pragma unroll
            for (int k = 0; k < strip_width; k++)
                triangle[k][within] = k == within ? pivot.inverse_root : row.at[k];
        }
        bool bad = isnan(pivot.inverse_root);
        if constexpr (Format::scaled) bad |= pivot.inverse_root >= 1 / Format::doubtful_root;
        const unsigned failures = warp_ballot(bad && top + within < task.n);
        if (failures && lane() == 0) {
            atomicCAS(task.verdicts + own.matrix, 0, top + __ffs(static_cast<int>(failures)));
            task.verdicts[task.batch] = 1;
        }
    }

    /* Copies the band's rows of the scratch to the factor, with zeros above the diagonal. Adjacent
     * lanes go along whichever way is adjacent in memory. */
    __device__ __forceinline__ void write_out(int left) const
    {
        __syncwarp();
        const bool by_rows = task.factor.column_stride == 1;
        const int line_pitch = static_cast<int>(by_rows ? task.factor.row_stride : task.factor.column_stride);
        T *const origin = &task.factor.at<T>(own.matrix, top, left);
        const int rows = task.n - top, columns = task.n - left, lead = top - left;
        constexpr int width = packet<T>::width, row_lanes = strip_width / width;
        if (by_rows && task.n % width == 0 && rows >= band_rows && lead > 0) {
#pragma unroll
            for (int r = lane() / row_lanes, c = lane() % row_lanes * width, i = 0; i < row_lanes / 2; i++, r += warp_size / row_lanes)
                *reinterpret_cast<packet<T> *>(origin + r * line_pitch + c) =
                    *reinterpret_cast<const packet<T> *>(&shared.scratch[band * band_rows + r][c]);
        } else {
#pragma unroll
            for (int i = 0, line = lane() / strip_width; i < strip_width / 2; i++, line += 2) {
                const int r = by_rows ? line : within, c = by_rows ? within : line;
                const T value = shared.scratch[band * band_rows + r][c];
                if (r < rows && c < columns) origin[line * line_pitch + within] = c <= r + lead ? value : 0;
            }
        }
        __syncwarp();
    }

    /* Zeroes the solved tile's counterpart above the diagonal. */
    __device__ __forceinline__ void clear_mirror_image() const
    {
        const bool by_rows = task.factor.column_stride == 1;
        const int64_t line_pitch = by_rows ? task.factor.row_stride : task.factor.column_stride;
        const int columns = min(tile_order, task.n - own.row * tile_order);
        const int length = by_rows ? columns : tile_order, lines = by_rows ? tile_order : columns;
        T *const origin = &task.factor.at<T>(own.matrix, own.column * tile_order, own.row * tile_order);
        const int along = threadIdx.x % tile_order;
        if (along >= length) return;
        T *element = origin + threadIdx.x / tile_order * line_pitch + along;
#pragma unroll 8
        for (int line = threadIdx.x / tile_order; line < lines; line += 2, element += 2 * line_pitch)
            *element = 0;
    }
};

} // namespace nd::cholesky::flow
