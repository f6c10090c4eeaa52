/* The arithmetic that finishes a strip. A lane holds one row of it in registers. */
#pragma once

#include "kernels/cholesky/cuda/tile.cuh"
#include "kernels/cholesky/cuda/tiled/formats.cuh"

namespace nd::cholesky
{

template <typename Format>
struct strip_row {
    using T = typename Format::real;
    static constexpr int width = packet<T>::width;

    T at[strip_width];

    /* Both take shared memory that is aligned to a packet. */
    __device__ __forceinline__ void load(const T *from)
    {
#pragma unroll
        for (int c = 0; c < strip_width; c += width) {
            const packet<T> next = *reinterpret_cast<const packet<T> *>(from + c);
#pragma unroll
            for (int w = 0; w < width; w++)
                at[c + w] = next.value[w];
        }
    }

    __device__ __forceinline__ void store(T *to, T scale) const
    {
#pragma unroll
        for (int c = 0; c < strip_width; c += width) {
            packet<T> next;
#pragma unroll
            for (int w = 0; w < width; w++)
                next.value[w] = at[c + w] * scale;
            *reinterpret_cast<packet<T> *>(to + c) = next;
        }
    }

    __device__ __forceinline__ T add_squares(T sum) const
    {
#pragma unroll
        for (const T element : at)
            sum = fma(element, element, sum);
        return sum;
    }

    /* Solves row * L^T = row, for a pivot strip's triangle. Substitution is stable where a product
     * with L's inverse is not. */
    __device__ __forceinline__ void substitute(const T (&triangle)[strip_width][strip_width])
    {
#pragma unroll
        for (int k = 0; k < strip_width; k++) {
            strip_row weights;
            weights.load(triangle[k]);
            at[k] *= weights.at[k];
#pragma unroll
            for (int c = k + 1; c < strip_width; c++)
                at[c] = fma(-at[k], weights.at[c], at[c]);
        }
    }

    struct pivot {
        T value, inverse_root; /* The second is NaN for a bad pivot, and for all after it. */
    };

    /* For a whole warp, whose first 16 lanes hold the fragment on the diagonal. It factors that,
     * and solves the other lanes' rows on the way. Lanes i and 16 + i get pivot i.
     *
     * Every lane works each pivot out for itself, from two elements that it fetched while the last
     * root was being taken. So no shuffle lies between one root and the next. */
    __device__ __forceinline__ pivot factor()
    {
        pivot own{};
        T next = warp_shuffle(at[0], 0);
#pragma unroll
        for (int k = 0; k < strip_width; k++) {
            const T scale = inverse_root_of(next);
            if (lane() % strip_width == k) own = {next, scale};
            if (k + 1 < strip_width) {
                const T link = warp_shuffle(at[k], k + 1) * scale;
                next = fma(-link, link, warp_shuffle(at[k + 1], k + 1));
                at[k + 1] = fma(-at[k] * scale, link, at[k + 1]);
            }
            at[k] *= scale;
#pragma unroll
            for (int c = k + 2; c < strip_width; c++)
                at[c] = fma(-at[k], warp_shuffle(at[k], c), at[c]);
        }
        return own;
    }

  private:
    /* A scaled pivot is doubtful long before it is subnormal. */
    __device__ __forceinline__ static T inverse_root_of(T value)
    {
        if constexpr (Format::scaled)
            return inverse_root(value, ptx::estimate_rsqrt(value));
        else
            return inverse_root(value);
    }
};

} // namespace nd::cholesky
