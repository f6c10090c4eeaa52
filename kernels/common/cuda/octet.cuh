/* Eight adjacent elements, which one thread moves with 16-byte accesses. */
#pragma once

#include "common/element.h"
#include "kernels/common/cuda/dtype.cuh"
#include "kernels/common/cuda/launch.cuh"

namespace nd
{

constexpr int octet_size = 8;

template <typename T>
struct octet_of {
    using vector = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
    static constexpr int vector_count = octet_size * sizeof(T) / sizeof(vector);

    /* Narrow elements are kept in words, so that they share registers until they are used. */
    std::conditional_t<sizeof(T) == 4, T, uint32_t> at[octet_size * sizeof(T) / 4];

    __device__ T operator[](int j) const
    {
        T value;
        memcpy(static_cast<void *>(&value), reinterpret_cast<const char *>(at) + j * sizeof(T),
               sizeof(T));
        return value;
    }

    __device__ void set(int j, T value)
    {
        memcpy(reinterpret_cast<char *>(at) + j * sizeof(T), &value, sizeof(T));
    }

    __device__ static bool fits_vectors(const T *memory, int count)
    {
        return count >= octet_size && reinterpret_cast<uintptr_t>(memory) % sizeof(vector) == 0;
    }

    /* For rows that start anywhere. count is what is left of the row, which may be more than an
     * octet or less than nothing. Elements past it are 0. */
    __device__ static octet_of load(const T *memory, int count)
    {
        octet_of out{};
        if (fits_vectors(memory, count)) {
            for (int k = 0; k < vector_count; k++) {
                const vector bits = __ldca(reinterpret_cast<const vector *>(memory) + k);
                memcpy(out.at + k * sizeof bits / 4, &bits, sizeof bits);
            }
        } else {
            for (int j = 0; j < octet_size; j++)
                if (j < count) out.set(j, memory[j]);
        }
        return out;
    }

    /* Stores element(j) for each j, with count as for load. */
    template <typename Element>
    __device__ static void store(T *memory, int count, Element element)
    {
        octet_of out{};
#pragma unroll
        for (int j = 0; j < octet_size; j++)
            out.set(j, static_cast<T>(element(j)));
        if (fits_vectors(memory, count)) {
            vector bits[vector_count];
            memcpy(bits, out.at, sizeof bits);
            for (int k = 0; k < vector_count; k++)
                __stwb(reinterpret_cast<vector *>(memory) + k, bits[k]);
        } else {
            for (int j = 0; j < octet_size; j++)
                if (j < count) memory[j] = out[j];
        }
    }
};

using octet = octet_of<float>;

/* element(j) for j below count, and then zeros. This is the path for edges, so it is kept short
 * rather than quick: a loop that shifts, since a variable index would take the octet out of
 * registers. */
template <typename Element>
__device__ octet collect(int count, Element element)
{
    octet out{};
#pragma unroll 1
    for (int j = 0; j < octet_size; j++) {
        for (int k = 1; k < octet_size; k++)
            out.at[k - 1] = out.at[k];
        out.at[octet_size - 1] = j < count ? element(j) : 0;
    }
    return out;
}

/* An octet as it was loaded. Unpacking waits for the load, so it is a step of its own. */
struct packed_octet {
    nd_dtype dtype; /* not f64 */
    uint32_t words[octet_size];

    __device__ octet unpack() const
    {
        octet out;
        if (dtype == ND_BF16)
            for (int j = 0; j < octet_size; j++)
                out.at[j] =
                    nd_f32_from_bits(j % 2 ? words[j / 2] & 0xffff0000 : words[j / 2] << 16);
        else if (dtype == ND_F16)
            for (int j = 0; j < octet_size; j++)
                out.at[j] = __half2float(__ushort_as_half(words[j / 2] >> j % 2 * 16));
        else
            memcpy(&out, words, sizeof out);
        return out;
    }
};

template <int Bytes>
__device__ void load_vectors(void *registers, const void *memory)
{
    for (int k = 0; k < Bytes / 16; k++) {
        const uint4 bits = __ldca(static_cast<const uint4 *>(memory) + k);
        memcpy(static_cast<char *>(registers) + k * sizeof bits, &bits, sizeof bits);
    }
}

/* The first count elements; memory is aligned to 16 bytes. */
template <typename T>
__device__ void load_octet(T (&registers)[octet_size], const T *memory, int count)
{
    if (count == octet_size) return load_vectors<sizeof registers>(registers, memory);
    for (int j = 0; j < octet_size - 1; j++)
        if (j < count) registers[j] = memory[j];
}

template <typename T>
__device__ void store_octet(T *memory, const T (&registers)[octet_size], int count)
{
    if (count == octet_size) {
        uint4 vectors[octet_size * sizeof(T) / 16];
        memcpy(vectors, registers, sizeof registers);
        for (size_t k = 0; k < ND_COUNT(vectors); k++)
            __stcs(reinterpret_cast<uint4 *>(memory) + k, vectors[k]);
    } else {
        for (int j = 0; j < octet_size - 1; j++)
            if (j < count) memory[j] = registers[j];
    }
}

/* An array of any float type, from some element on. */
struct float_array {
    nd_dtype dtype;
    const void *data;

    __device__ float_array(nd_dtype type, const void *array, int64_t start)
        : dtype(type), data(static_cast<const char *>(array) + start * nd_dtype_size(type))
    {
    }

    __device__ float at(int i) const
    {
        return nd_load_f32(dtype, data, i);
    }

    /* Element i is aligned to 16 bytes. Only count elements are read, and the rest are 0. */
    __device__ packed_octet load(int i, int count) const
    {
        packed_octet out{dtype};
        if (count < octet_size || dtype == ND_F64) {
            const octet values = collect(count, [&](int j) { return at(i + j); });
            memcpy(out.words, &values, sizeof values);
            out.dtype = ND_F32;
        } else if (dtype == ND_F32) {
            load_vectors<4 * octet_size>(out.words, static_cast<const float *>(data) + i);
        } else {
            load_vectors<2 * octet_size>(out.words, static_cast<const uint16_t *>(data) + i);
        }
        return out;
    }
};

} // namespace nd
