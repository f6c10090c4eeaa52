#pragma once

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

} // namespace nd
