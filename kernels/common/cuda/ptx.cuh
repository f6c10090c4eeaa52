/* Instructions that CUDA C++ has no plain word for. All work from compute capability 8.0. */
#pragma once

#include <cuda_runtime.h>

#include "common/dtype.h"

namespace nd::ptx
{

__device__ __forceinline__ unsigned shared_address(const void *shared)
{
    return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

/* An estimate of 1 / sqrt(x), good to 22 bits, for which a subnormal x is zero. */
__device__ __forceinline__ float estimate_rsqrt(float x)
{
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* The same, good to 20 bits. */
__device__ __forceinline__ double estimate_rsqrt(double x)
{
    asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
    return x;
}

/* For a whole warp: sum[16][8] += a[16][16] * b[16][8], with a and b of f16 or bf16, two to a word
 * and the first in the low half. With g = lane / 4 and t = lane % 4, a lane has
 *   a:    x, z: row g;  y, w: row g + 8;  x, y: columns 2t, 2t + 1;  z, w: those plus 8
 *   b:    column g;  x: rows 2t, 2t + 1;  y: those plus 8
 *   sum:  0, 1: row g;  2, 3: row g + 8;  columns 2t, 2t + 1 */
template <nd_dtype Dtype>
__device__ __forceinline__ void multiply_add(float (&sum)[4], uint4 a, uint2 b)
{
    static_assert(Dtype == ND_F16 || Dtype == ND_BF16);
    if constexpr (Dtype == ND_F16)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    else
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/* The same in f64, with a depth of 8. A lane has two columns of a's rows g and g + 8, and the same
 * two rows of b's column g. */
__device__ __forceinline__ void multiply_add(double (&sum)[4], const double2 (&a)[2], double2 b)
{
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
        : "d"(a[0].x), "d"(a[1].x), "d"(a[0].y), "d"(a[1].y), "d"(b.x), "d"(b.y));
#else
#pragma unroll
    for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sum[i % 2 * 2]), "+d"(sum[i % 2 * 2 + 1])
            : "d"(i < 2 ? a[i % 2].x : a[i % 2].y), "d"(i < 2 ? b.x : b.y));
#endif
}

/* For a whole warp: loads four 8 by 8 matrices of 16-bit elements, a word of each to a lane. Lane i
 * names row i % 8 of matrix i / 8. */
__device__ __forceinline__ uint4 ldmatrix(const uint4 *shared_row)
{
    const unsigned from = shared_address(shared_row);
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(from)
                 : "memory");
    return words;
}

/* Later loads see whatever any block wrote before it released this value. */
__device__ __forceinline__ int load_acquire(const int *global)
{
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
    return value;
}

/* Raises a counter to at least this value, and releases whatever this thread has written or has met
 * at a barrier. */
__device__ __forceinline__ void raise_and_release(int *global, int value)
{
    asm volatile("red.release.gpu.global.max.s32 [%0], %1;" : : "l"(global), "r"(value) : "memory");
}

/* Waits at one of a block's 16 barriers until so many threads have come. Barrier 0 is
 * __syncthreads's. */
__device__ __forceinline__ void barrier_sync(int barrier, int threads)
{
    asm volatile("barrier.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

/* Counts as having come to that barrier, and goes on. */
__device__ __forceinline__ void barrier_arrive(int barrier, int threads)
{
    asm volatile("barrier.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

/* Asks for memory to be brought into the L2 cache. The calling threads have ranks below count. */
__device__ __forceinline__ void prefetch(const void *global, int bytes, int rank, int count)
{
    constexpr int line = 128;
#pragma unroll 1
    for (int at = rank * line; at < bytes; at += count * line)
        asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global) + at));
}

/* Starts a copy from global to shared memory. Unless live, it writes zeros and reads nothing.
 * Copies of 16 bytes pass the L1 cache by. */
template <typename T>
__device__ __forceinline__ void cp_async(T *shared, const T *global, bool live)
{
    static_assert(sizeof(T) == 16 || sizeof(T) == 4);
    const unsigned to = shared_address(shared);
    const size_t from = __cvta_generic_to_global(global);
    const unsigned bytes = live ? sizeof(T) : 0;
    if constexpr (sizeof(T) == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(to), "l"(from), "r"(bytes)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :
                     : "r"(to), "l"(from), "r"(bytes)
                     : "memory");
}

/* Makes a batch of the copies that this thread has started since its last; there may be none. */
__device__ __forceinline__ void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" : : : "memory");
}

/* Waits for all but this thread's newest Pending batches. Other threads need a barrier as well. */
template <int Pending>
__device__ __forceinline__ void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

/* A barrier in shared memory, whose phase turns between 0 and 1 each time that all have arrived. */
using mbarrier = uint64_t;

__device__ __forceinline__ void initialize(mbarrier *barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                 :
                 : "r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

__device__ __forceinline__ void arrive(mbarrier *barrier)
{
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
                 :
                 : "r"(shared_address(barrier))
                 : "memory");
}

/* Arrives once all the copies that this thread has started are done, and does not wait for that. */
__device__ __forceinline__ void arrive_after_cp_async(mbarrier *barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :
                 : "r"(shared_address(barrier))
                 : "memory");
}

/* Pauses briefly if that phase is not over. For a new barrier, phase 1 is. */
__device__ __forceinline__ bool is_over(mbarrier *barrier, int phase)
{
    int over;
    asm volatile("{ .reg .pred p; "
#if __CUDA_ARCH__ >= 900
                 "mbarrier.try_wait.parity.shared.b64 p, [%1], %2; "
#else
                 "mbarrier.test_wait.parity.shared.b64 p, [%1], %2; @!p nanosleep.u32 20; "
#endif
                 "selp.s32 %0, 1, 0, p; }"
                 : "=r"(over)
                 : "r"(shared_address(barrier)), "r"(phase)
                 : "memory");
    return over;
}

__device__ __forceinline__ void wait_for_phase(mbarrier *barrier, int phase)
{
    while (!is_over(barrier, phase)) {
    }
}

} // namespace nd::ptx
