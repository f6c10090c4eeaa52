/* The threads that work on one block of a pattern together: a warp, or a whole thread block. */
#pragma once

#include "kernels/common/cuda/chunks.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace nd::sparse
{

constexpr int team_threads = 256; /* in a thread block, for teams of either size */

/* A kernel has one, and all its members make the same calls. */
template <int Size>
struct team {
    static_assert(Size == warp_size || Size == team_threads);
    static constexpr int size = Size, warps = Size / warp_size, per_block = team_threads / Size;

    __device__ static int rank()
    {
        return static_cast<int>(threadIdx.x % Size);
    }

    /* The team's piece. */
    __device__ static int64_t number(int64_t first_block)
    {
        return first_block * per_block + grid_index() / Size;
    }

    /* Launches Kernel(arguments..., first_block) with a team for each piece, and up to seven spare.
     * length is the most elements that a piece has. */
    template <auto Kernel, typename... Arguments>
    static nd_status launch_teams(nd_stream *stream, int64_t pieces, int length,
                                  size_t shared_bytes_each, Arguments... arguments)
    {
        constexpr int64_t elements_per_launch = int64_t{1} << 31;
        const long_grid grid{nd_ceil_div(pieces, per_block),
                             elements_per_launch / per_block / ND_MAX(length, team_threads),
                             team_threads, per_block * shared_bytes_each};
        return launch_blocks<Kernel>(stream, grid, arguments...);
    }

    __device__ static void sync()
    {
        if constexpr (warps == 1)
            __syncwarp();
        else
            __syncthreads();
    }

    struct sums {
        int all, earlier_warps;
    };

    __device__ sums add(int value)
    {
        value = warp_add(value);
        if constexpr (warps == 1) return {value, 0};
        value = exchange(value);
        const int all = warp_add(value);
        const int earlier = warp_add(lane() < rank() / warp_size ? value : 0);
        return {all, earlier};
    }

    __device__ int total(int value)
    {
        value = warp_add(value);
        return warps == 1 ? value : warp_add(exchange(value));
    }

    __device__ unsigned unite(unsigned bits)
    {
        bits = warp_or(bits);
        return warps == 1 ? bits : warp_or(exchange(bits));
    }

  private:
    int turn = 0;

    /* Gives lane w the value of warp w, and the other lanes 0. Two sets of places take turns, so
     * one barrier is enough. */
    template <typename T>
    __device__ T exchange(T value)
    {
        __shared__ T of_warp[2][warps];
        turn ^= 1;
        if (lane() == 0) of_warp[turn][rank() / warp_size] = value;
        __syncthreads();
        return lane() < warps ? of_warp[turn][lane()] : 0;
    }
};

using warp_team = team<warp_size>;
using block_team = team<team_threads>;

} // namespace nd::sparse
