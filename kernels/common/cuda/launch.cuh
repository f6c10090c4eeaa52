/* The one way to launch a kernel, and what a kernel does with its grid as a whole.
 *
 * CUDA loads a kernel at its first launch, which can stall every stream behind running work.
 * Naming a kernel in nd::launch enlists it before main, and opening the device loads them all and
 * allows each the card's whole shared memory. */
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/device/cuda.h"

namespace nd
{

/* A kernel is built for every card, or else for those of one compute capability alone. */
constexpr int any_capability = 0;

struct kernel_entry {
    kernel_entry(const void *kernel, int built_for) noexcept;
    const void *const function;
    const int capability;
    const kernel_entry *const next;
};

template <auto Kernel, int Capability>
inline const kernel_entry enlisted{reinterpret_cast<const void *>(Kernel), Capability};

struct launch_shape {
    dim3 blocks, threads;
    size_t shared_bytes = 0;
};

template <auto Kernel, int Capability = any_capability, typename... Arguments>
nd_status launch(nd_stream *stream, launch_shape shape, Arguments... arguments)
{
    static_cast<void>(&enlisted<Kernel, Capability>);
    ND_TRY(nd_cuda_pace(stream));
    Kernel<<<shape.blocks, shape.threads, shape.shared_bytes, nd_cuda_stream(stream)>>>(
        arguments...);
    return nd_cuda_check(cudaGetLastError(), "launching a kernel");
}

/* For kernels that walk count items with grid_index and grid_stride. */
inline launch_shape strided(const nd_stream *stream, int64_t count)
{
    constexpr int threads = 256, blocks_per_processor = 32;
    const int64_t most = int64_t{stream->device->processors} * blocks_per_processor;
    const int64_t needed = ND_MAX(nd_ceil_div(count, threads), 1);
    return {static_cast<unsigned>(ND_MIN(needed, most)), threads};
}

__device__ inline int64_t grid_index()
{
    return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline int64_t grid_stride()
{
    return int64_t{gridDim.x} * blockDim.x;
}

/* Lowers a word of device memory to i. It looks first, or a tensor full of faults would queue all
 * its threads on that word. */
__device__ inline void note_bad(uint64_t *first_bad, int64_t i)
{
    auto *word = reinterpret_cast<unsigned long long *>(first_bad);
    const auto index = static_cast<unsigned long long>(i);
    if (index < __ldcg(word)) atomicMin(word, index);
}

/* For a 64-bit word of either signedness. CUDA has atomics for only one of them. */
template <typename T>
__device__ void add_atomically(T *word, std::common_type_t<T> term)
{
    static_assert(sizeof(T) == sizeof(unsigned long long));
    if (term)
        atomicAdd(reinterpret_cast<unsigned long long *>(word),
                  static_cast<unsigned long long>(term));
}

/* The launch's shared_bytes, aligned to 16. */
template <typename T = char>
__device__ T *dynamic_shared()
{
    extern __shared__ __align__(16) char dynamic_bytes[];
    return reinterpret_cast<T *>(dynamic_bytes);
}

} // namespace nd
