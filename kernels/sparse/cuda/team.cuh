/* The threads that work on one block of a pattern together: a warp, or a whole thread block. */
#pragma once

#include "kernels/common/cuda/warp.cuh"

namespace nd::sparse
{

constexpr int team_threads = 256; /* in a thread block, for teams of either size */

/* How many of the lanes below this one are in a ballot. */
__device__ inline int count_below(unsigned ballot)
{
    return __popc(ballot & ((1u << lane()) - 1));
}

/* A kernel has one, and all its members make the same calls. */
template <int Size>
struct team {
    static_assert(Size == warp_size || Size == team_threads);
    static constexpr int size = Size, warps = Size / warp_size, per_block = team_threads / Size;

    __device__ static int rank()
    {
        return static_cast<int>(threadIdx.x % Size);
    }

    /* Among the launch's teams. */
    __device__ static int64_t number()
    {
        return grid_index() / Size;
    }

    /* A team for each piece, and up to seven spare. Kernel's first argument is the piece of the
     * first team; it takes a second launch only beyond a billion. */
    template <auto Kernel, typename... Arguments>
    static nd_status launch_each(nd_stream *stream, int64_t pieces, size_t shared_bytes_each,
                                 Arguments... arguments)
    {
        constexpr int64_t most = int64_t{1} << 30;
        for (int64_t first = 0; first < pieces; first += most) {
            const auto blocks =
                static_cast<unsigned>(nd_ceil_div(ND_MIN(pieces - first, most), per_block));
            ND_TRY(launch<Kernel>(stream, {blocks, team_threads, per_block * shared_bytes_each},
                                  first, arguments...));
        }
        return nd_ok();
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
        value = __reduce_add_sync(whole_warp, value);
        if constexpr (warps == 1) return {value, 0};
        value = exchange(value);
        const int all = __reduce_add_sync(whole_warp, value);
        const int earlier = __reduce_add_sync(whole_warp, lane() < rank() / warp_size ? value : 0);
        return {all, earlier};
    }

    __device__ int total(int value)
    {
        value = __reduce_add_sync(whole_warp, value);
        return warps == 1 ? value : __reduce_add_sync(whole_warp, exchange(value));
    }

    __device__ unsigned unite(unsigned bits)
    {
        bits = __reduce_or_sync(whole_warp, bits);
        return warps == 1 ? bits : __reduce_or_sync(whole_warp, exchange(bits));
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
