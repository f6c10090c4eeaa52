/* Eight adjacent elements of a row. Rows start anywhere, so a thread moves its run with vector
 * accesses where that is whole and aligned, and otherwise an element at a time. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/int8/cuda/stages.cuh"

namespace nd::int8
{

constexpr int run_length = 8;

/* Calls launch with a value of the type that dtype names. */
template <typename Launch>
nd_status with_float_type(nd_dtype dtype, Launch launch)
{
    if (dtype == ND_F32) return launch(float{});
    return dtype == ND_F16 ? launch(__half{}) : launch(__nv_bfloat16{});
}

template <typename T>
struct run {
    using vector = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
    static constexpr int vector_count = run_length * sizeof(T) / sizeof(vector);

    /* Words, so that narrow elements share registers until they are used. */
    vector vectors[vector_count];

    __device__ T operator[](int j) const
    {
        T value;
        memcpy(static_cast<void *>(&value), reinterpret_cast<const char *>(vectors) + j * sizeof(T),
               sizeof(T));
        return value;
    }

    __device__ void set(int j, T value)
    {
        memcpy(reinterpret_cast<char *>(vectors) + j * sizeof(T), &value, sizeof(T));
    }

    __device__ static bool fits_vectors(const T *memory, int count)
    {
        return count >= run_length && reinterpret_cast<uintptr_t>(memory) % sizeof(vector) == 0;
    }

    /* count is what is left of the row, which may be more than a run or less than nothing.
     * Elements past it are 0. */
    __device__ static run load(const T *memory, int count)
    {
        run out{};
        if (fits_vectors(memory, count)) {
            for (int k = 0; k < vector_count; k++)
                out.vectors[k] = __ldca(reinterpret_cast<const vector *>(memory) + k);
        } else {
            for (int j = 0; j < run_length; j++)
                if (j < count) out.set(j, memory[j]);
        }
        return out;
    }

    __device__ void store(T *memory, int count) const
    {
        if (fits_vectors(memory, count)) {
            for (int k = 0; k < vector_count; k++)
                __stwb(reinterpret_cast<vector *>(memory) + k, vectors[k]);
        } else {
            for (int j = 0; j < run_length; j++)
                if (j < count) memory[j] = (*this)[j];
        }
    }
};

/* Stores element(j) for each j of a run. */
template <typename T, typename Element>
__device__ void store_run(T *memory, int count, Element element)
{
    run<T> out{};
#pragma unroll
    for (int j = 0; j < run_length; j++)
        out.set(j, static_cast<T>(element(j)));
    out.store(memory, count);
}

} // namespace nd::int8
