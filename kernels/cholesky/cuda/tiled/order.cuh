/* The flow's jobs, and the order in which blocks take them. */
#pragma once

#include <climits>

#include "kernels/cholesky/cuda/tiled/attempt.cuh"

namespace nd::cholesky::flow
{

/* A job solves a tile below the diagonal, or factors one on it. Or it does both, for a diagonal
 * tile and the one on its left, which saves the chain a hand-over from block to block. */
struct job {
    int matrix, row, column; /* of the first tile; matrix is -1 when there are no more */
    bool solves, factors;

    /* For a whole warp. The shuffles also show the compiler that no lane will branch alone. */
    __device__ job of_first_lane() const
    {
        const int steps = warp_shuffle(solves + 2 * factors, 0);
        return {warp_shuffle(matrix, 0), warp_shuffle(row, 0), warp_shuffle(column, 0),
                steps % 2 == 1, steps >= 2};
    }
};

/* Whether any job does both. Two tiles of f64 sums would not fit in registers. */
template <typename Format>
constexpr bool fuses = std::is_same_v<typename Format::real, float>;

/* Each job needs only earlier ones, so whoever waits, waits for a block that is running.
 *
 * A cohort of matrices goes in rounds, one a column. A round starts with every matrix's jobs for
 * the next diagonal tile and the one on its left, which the chain is waiting for. The column's
 * other tiles follow, each matrix's together, since those share a row in L2. The many tiles below
 * the panel's last row come a few rounds later, and so find their pivots ready. */
template <typename Format>
class job_order
{
    static constexpr int lag = 3;

    const attempt &task;
    const piece columns;
    /* The round in hand, the first matrix of its cohort, and how many jobs came before it. */
    int round = columns.begin - 1, first = 0, passed = 0;

  public:
    __host__ __device__ job_order(const attempt &task, piece columns) : task(task), columns(columns)
    {
    }

    /* Tickets must rise from call to call. */
    __host__ __device__ job find(int ticket)
    {
        while (first < task.batch) {
            int at = ticket - passed;
            const job found = find_in_round(at);
            if (found.matrix >= 0) return found;
            passed = ticket - at;
            if (++round < columns.end + lag) continue;
            round = columns.begin - 1;
            first += columns.cohort;
        }
        return {-1};
    }

    int count()
    {
        find(INT_MAX);
        return passed;
    }

  private:
    /* If the round has no job at that place, this takes all of its jobs off the place. */
    __host__ __device__ job find_in_round(int &at) const
    {
        const int matrices = ND_MIN(columns.cohort, task.batch - first), next = round + 1;
        const auto is_among = [&](int each) {
            if (at < matrices * each) return true;
            at -= matrices * each;
            return false;
        };
        const bool chains = next < columns.end, has_left = round >= task.panel_begin;
        if (is_among(chains && has_left)) return {first + at, next, round, true, fuses<Format>};
        if (is_among(chains && !(has_left && fuses<Format>)))
            return {first + at, next, next, false, true};

        const int near = height(round, next + 1, task.panel_end);
        if (near && is_among(near))
            return {first + at / near, next + 1 + at % near, round, true, false};
        const int far = height(round - lag, task.panel_end, task.tiles);
        if (far && is_among(far))
            return {first + at / far, task.panel_end + at % far, round - lag, true, false};
        return {-1};
    }

    /* How many of the rows from top up to bottom have a tile of that column in this launch. */
    __host__ __device__ int height(int column, int top, int bottom) const
    {
        return column < columns.begin || column >= columns.end ? 0 : ND_MAX(bottom - top, 0);
    }
};

} // namespace nd::cholesky::flow
