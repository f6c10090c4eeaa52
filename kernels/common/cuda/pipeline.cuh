/* A ring of buffers in shared memory, which one warp of a block fills from global memory while the
 * other warps use them. Each stage has two mbarriers, so neither side waits for the whole block. */
#pragma once

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace nd
{

/* The way of copying that every card has. All the lanes of the filling warp make each call. */
struct copy_by_lanes {
    static constexpr int arrivals = warp_size;

    __device__ static void start(uint4 *shared, const uint4 *global, int packets, ptx::mbarrier *)
    {
#pragma unroll 4
        for (int at = lane(); at < packets; at += warp_size)
            ptx::cp_async(shared + at, global + at, true);
    }

    __device__ static void commit(ptx::mbarrier *full)
    {
        ptx::arrive_after_cp_async(full);
    }

    /* These two put later copies after this thread's use of a memory, as cp.async is anyway. */
    __device__ static void fence_shared()
    {
    }

    __device__ static void fence_global()
    {
    }
};

/* Each thread has its own pipeline over the block's one memory, and passes through every stage. */
template <typename Copy, typename Stage, int Stages>
class pipeline
{
  public:
    struct memory {
        Stage stages[Stages];
        ptx::mbarrier full[Stages], empty[Stages];
    };

    /* For the whole block, of which so many warps will drain. It ends in a barrier. */
    __device__ pipeline(memory &shared, int consumers) : shared(shared)
    {
        if (threadIdx.x < Stages) {
            ptx::initialize(&shared.full[threadIdx.x], Copy::arrivals);
            ptx::initialize(&shared.empty[threadIdx.x], consumers * warp_size);
            Copy::fence_shared();
        }
        __syncthreads();
    }

    /* For a whole warp: calls start(stage, copy) once the next stage is free. That calls
     * copy(shared, global, packets) for each piece of the stage. */
    template <typename Start>
    __device__ __forceinline__ void fill(Start start)
    {
        ptx::wait_for_phase(&shared.empty[stage], phase ^ 1);
        ptx::mbarrier *const full = &shared.full[stage];
        start(shared.stages[stage], [full](uint4 *to, const uint4 *from, int packets) {
            Copy::start(to, from, packets, full);
        });
        Copy::commit(full);
        advance();
    }

    /* For a whole warp: calls use(stage) once the next stage is full, and then frees it.
     * Arriving does not wait for loads that are under way, and TMA can overtake them. So a fence
     * comes first, unless use reads only by the same path as the copies, as wgmma does. */
    template <bool ReadsLikeCopies = false, typename Use>
    __device__ __forceinline__ void drain(Use use)
    {
        ptx::wait_for_phase(&shared.full[stage], phase);
        use(static_cast<const Stage &>(shared.stages[stage]));
        if constexpr (!ReadsLikeCopies) Copy::fence_shared();
        __syncwarp();
        ptx::arrive(&shared.empty[stage]);
        advance();
    }

  private:
    __device__ void advance()
    {
        if (++stage < Stages) return;
        stage = 0;
        phase ^= 1;
    }

    memory &shared;
    int stage = 0, phase = 0;
};

} // namespace nd
