/* Hopper's own instructions: bulk copies by the tensor memory accelerator (TMA), and products by a
 * warpgroup, which is four warps from a multiple of four. Only a file named *_sm90a.cu may include
 * this. It is built for that architecture alone, and its kernels run on no other. */
#pragma once

#include "kernels/common/cuda/pipeline.cuh"

namespace nd
{

/* A pipeline's way of copying, in which one lane asks for a whole piece. */
struct copy_by_tma {
    static constexpr int arrivals = 1;

    __device__ static void start(uint4 *shared, const uint4 *global, int packets,
                                 ptx::mbarrier *full)
    {
        if (lane() != 0) return;
        asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2; "
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1], %2, [%3];"
                     :
                     : "r"(ptx::shared_address(shared)), "l"(__cvta_generic_to_global(global)),
                       "r"(packets * int{sizeof(uint4)}), "r"(ptx::shared_address(full))
                     : "memory");
    }

    __device__ static void commit(ptx::mbarrier *full)
    {
        if (lane() == 0) ptx::arrive(full);
    }

    __device__ static void fence_shared()
    {
        asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
    }

    __device__ static void fence_global()
    {
        asm volatile("fence.proxy.async.global;" : : : "memory");
    }
};

} // namespace nd

namespace nd::ptx
{

/* Describes an operand of 16 columns in shared memory, made of matrices as ldmatrix takes them: 8
 * rows of one packet each. The second 8 columns follow the first, and the next 8 rows are `pitch`
 * packets on. Adding a number of packets to a descriptor moves it by them. */
__device__ __forceinline__ uint64_t describe(const uint4 *shared, int pitch)
{
    return (shared_address(shared) >> 4 & 0x3fff) | 8 << 16 | static_cast<uint64_t>(pitch) << 32;
}

#define ND_EIGHT_SUMS(i)                                                                           \
    "+f"(sum[i][0][0]), "+f"(sum[i][0][1]), "+f"(sum[i][0][2]), "+f"(sum[i][0][3]),                \
        "+f"(sum[i][1][0]), "+f"(sum[i][1][1]), "+f"(sum[i][1][2]), "+f"(sum[i][1][3])

/* For a whole warpgroup, within run_wgmmas: sum = a * b^T, or if it adds, sum += a * b^T. The
 * operands are f16; a has 64 rows, and b has 64 or 128. Each warp gets 16 rows of the sum, and has
 * each 8 columns of them as multiply_add does. */
__device__ __forceinline__ void wgmma(float (&sum)[4][2][4], uint64_t a, uint64_t b, bool adds)
{
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                 "%32, %33, p, 1, 1, 0, 0; }"
                 : ND_EIGHT_SUMS(0), ND_EIGHT_SUMS(1), ND_EIGHT_SUMS(2), ND_EIGHT_SUMS(3)
                 : "l"(a), "l"(b), "r"(int{adds}));
}

__device__ __forceinline__ void wgmma(float (&sum)[8][2][4], uint64_t a, uint64_t b, bool adds)
{
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; "
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
                 "%64, %65, p, 1, 1, 0, 0; }"
                 : ND_EIGHT_SUMS(0), ND_EIGHT_SUMS(1), ND_EIGHT_SUMS(2), ND_EIGHT_SUMS(3),
                   ND_EIGHT_SUMS(4), ND_EIGHT_SUMS(5), ND_EIGHT_SUMS(6), ND_EIGHT_SUMS(7)
                 : "l"(a), "l"(b), "r"(int{adds}));
}

#undef ND_EIGHT_SUMS

/* Calls start(), which starts products into sum, and waits for them. Unless the sum is Kept, the
 * first of them must not add, and what the sum held does not matter. */
template <bool Kept, int Strips, typename Start>
__device__ __forceinline__ void run_wgmmas(float (&sum)[Strips][2][4], Start start)
{
    /* The empty statements keep the compiler from touching the sum while the products run. */
#pragma unroll
    for (int i = 0; i < 8 * Strips; i++) {
        if constexpr (!Kept) asm volatile("" : "=f"(sum[i / 8][i / 4 % 2][i % 4]));
        asm volatile("" : "+f"(sum[i / 8][i / 4 % 2][i % 4]));
    }
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
    start();
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 :
                 :
                 : "memory");
#pragma unroll
    for (int i = 0; i < 8 * Strips; i++)
        asm volatile("" : "+f"(sum[i / 8][i / 4 % 2][i % 4]));
}

} // namespace nd::ptx
