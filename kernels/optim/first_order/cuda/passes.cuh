/* The three passes of plan.h on the card. Each queues a fixed number of launches, with a thread
 * block for each chunk, and leaves what it decides in the workspace for the next. */
#pragma once

#include "kernels/common/cuda/dtype.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/optim/first_order/reduce.h"

namespace nd::optim
{

constexpr int threads = 128, warps = threads / warp_size;
constexpr int chunk_size = 4096;

/* After a refusal, these two find the verdict and do nothing. */
nd_status dry_run(nd_stream *stream, const nd_plan &plan);
nd_status apply(nd_stream *stream, const nd_plan &plan);

/* Even for no items there is a block, since an empty launch is an error. */
inline launch_shape block_each(int64_t items)
{
    return {static_cast<unsigned>(ND_MAX(items, 1)), threads};
}

template <typename T>
__device__ T from_lane_above(T value, int distance)
{
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (uint32_t &word : words)
        word = warp_shuffle_down(word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}

/* Joins a value from every thread, in a fixed order. Only thread 0 gets the result. Once a kernel.
 */
template <auto Join, typename T>
__device__ T join_block(T value)
{
    __shared__ T of_warp[warps];
    for (int distance = warp_size / 2; distance; distance /= 2)
        value = Join(value, from_lane_above(value, distance));
    if (threadIdx.x % warp_size == 0) of_warp[threadIdx.x / warp_size] = value;
    __syncthreads();
    if (threadIdx.x == 0)
        for (int warp = 1; warp < warps; warp++)
            value = Join(value, of_warp[warp]);
    return value;
}

/* The same for what a pass found in each of a tensor's chunks. */
template <auto Join, typename T>
__device__ T join_chunks(const nd_step_entry &entry, const T *found)
{
    T value{};
    for (int64_t k = threadIdx.x; k < entry.chunks; k += threads)
        value = Join(value, found[entry.first_chunk + k]);
    return join_block<Join>(value);
}

/* ---- Shares ----
 *
 * A warp works on one block of state at a time. A lane's share of it is two runs of four elements,
 * half a block apart, so that every access is one vector and a warp's vectors are adjacent. */

constexpr int run_size = 4, runs = 2, share_size = runs * run_size;
static_assert(share_size * warp_size == ND_STATE_BLOCK && chunk_size % ND_STATE_BLOCK == 0);

template <typename T>
constexpr int words_a_run = run_size * sizeof(T) / 4;

/* A share as it lies in memory. Unpacking waits for the load, so it is a separate step: a lane
 * first asks for all its arrays, whatever their types. */
struct packed {
    uint32_t words[share_size];

    template <typename T>
    __device__ T get(int i) const
    {
        return static_cast<T>(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
    }

    /* Into bits that are still 0. */
    template <typename T>
    __device__ void put(int i, T bits)
    {
        words[i * sizeof(T) / 4] |= uint32_t{bits} << i * sizeof(T) % 4 * 8;
    }
};

struct floats {
    float at[share_size];
};

/* Where a lane's share is. Only a tensor's last block may not be Whole. */
template <bool Whole>
struct share {
    int64_t block_start;
    int block_length;

    /* How far an element of the share lies from its first. */
    __device__ static int offset(int i)
    {
        return i / run_size * warp_size * run_size + i % run_size;
    }

    __device__ static int place(int i)
    {
        return threadIdx.x % warp_size * run_size + offset(i);
    }

    __device__ bool holds(int i) const
    {
        return Whole || place(i) < block_length;
    }

    template <typename T>
    __device__ T *element(T *array, int i) const
    {
        __builtin_assume(__isGlobal(array));
        return array + block_start + place(i);
    }

    /* Accesses go through intrinsics, which the compiler does not split, and are marked as
     * streaming so that the tables stay in the caches. */
    template <typename T>
    using vector = std::conditional_t<sizeof(T) == 4, uint4,
                                      std::conditional_t<sizeof(T) == 2, uint2, uint32_t>>;

    /* T is the unsigned type of an element's size. Elements past the end are 0. */
    template <typename T>
    __device__ packed load(const void *array) const
    {
        const T *elements = static_cast<const T *>(array);
        packed out{};
        if constexpr (Whole) {
            for (int run = 0; run < runs; run++) {
                const auto bits =
                    __ldcs(reinterpret_cast<const vector<T> *>(element(elements, run * run_size)));
                memcpy(out.words + run * words_a_run<T>, &bits, sizeof bits);
            }
        } else {
            for (int i = 0; i < share_size; i++)
                if (holds(i)) out.put(i, *element(elements, i));
        }
        return out;
    }

    template <typename T>
    __device__ void store(void *array, const packed &in) const
    {
        T *elements = static_cast<T *>(array);
        if constexpr (Whole) {
            for (int run = 0; run < runs; run++) {
                vector<T> bits;
                memcpy(&bits, in.words + run * words_a_run<T>, sizeof bits);
                __stcs(reinterpret_cast<vector<T> *>(element(elements, run * run_size)), bits);
            }
        } else {
            for (int i = 0; i < share_size; i++)
                if (holds(i)) *element(elements, i) = in.get<T>(i);
        }
    }

    /* f64 arrives as f32. */
    __device__ packed load_floats(nd_dtype dtype, const void *array) const
    {
        if (dtype == ND_F32) return load<uint32_t>(array);
        if (dtype != ND_F64) return load<uint16_t>(array);
        packed out{};
        for (int i = 0; i < share_size; i++)
            if (holds(i))
                out.put(i, __float_as_uint(static_cast<float>(
                               *element(static_cast<const double *>(array), i))));
        return out;
    }
};

/* Calls visit with the lane's share of each block that its warp has in the chunk. */
template <typename Visit>
__device__ void for_each_share(const nd_chunk &chunk, Visit visit)
{
    int offset = threadIdx.x / warp_size * ND_STATE_BLOCK;
#pragma unroll 1
    for (; offset + ND_STATE_BLOCK <= chunk.length; offset += warps * ND_STATE_BLOCK)
        visit(share<true>{chunk.start + offset, ND_STATE_BLOCK});
    if (offset < chunk.length) visit(share<false>{chunk.start + offset, chunk.length - offset});
}

__device__ inline floats unpack(nd_dtype dtype, const packed &in)
{
    floats out;
    if (dtype == ND_F16)
        for (int i = 0; i < share_size; i++)
            out.at[i] = __half2float(__ushort_as_half(in.get<uint16_t>(i)));
    else if (dtype == ND_BF16)
        for (int i = 0; i < share_size; i++)
            out.at[i] = nd_bf16_to_f32(in.get<uint16_t>(i));
    else
        memcpy(&out, &in, sizeof out);
    return out;
}

__device__ inline packed pack(nd_dtype dtype, const floats &in)
{
    packed out{};
    if (dtype == ND_F32) {
        memcpy(&out, &in, sizeof out);
    } else if (dtype == ND_F16) {
        for (int i = 0; i < share_size; i += 2) {
            const __half2_raw pair = __floats2half2_rn(in.at[i], in.at[i + 1]);
            memcpy(&out.words[i / 2], &pair, sizeof pair);
        }
    } else {
        for (int i = 0; i < share_size; i += 2) {
            const __nv_bfloat162_raw pair = __floats2bfloat162_rn(in.at[i], in.at[i + 1]);
            memcpy(&out.words[i / 2], &pair, sizeof pair);
        }
    }
    return out;
}

__device__ inline double add_squares(double sum, const floats &values, float scale = 1)
{
    for (const float value : values.at) {
        const double scaled = value * scale;
        sum += scaled * scaled;
    }
    return sum;
}

} // namespace nd::optim
