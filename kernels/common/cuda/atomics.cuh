/* Atomics on 64-bit words, which CUDA offers for one type only. */
#pragma once

#include <type_traits>

#include "kernels/common/cuda/launch.cuh"

namespace nd
{

/* Lowers a word of device memory to i. It looks first, or a tensor full of faults would queue all
 * its threads on that word. */
__device__ inline void note_bad(uint64_t *first_bad, int64_t i)
{
    auto *word = reinterpret_cast<unsigned long long *>(first_bad);
    const auto index = static_cast<unsigned long long>(i);
    if (index < __ldcg(word)) atomicMin(word, index);
}

/* For either signedness. */
template <typename T>
__device__ void add_atomically(T *word, std::common_type_t<T> term)
{
    static_assert(sizeof(T) == sizeof(unsigned long long));
    if (term)
        atomicAdd(reinterpret_cast<unsigned long long *>(word),
                  static_cast<unsigned long long>(term));
}

} // namespace nd
