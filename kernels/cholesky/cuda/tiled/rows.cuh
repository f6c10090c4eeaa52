/* The arithmetic that finishes a strip. A lane holds one row of it in registers. */
#pragma once

#include "kernels/cholesky/cuda/tile.cuh"
#include "kernels/cholesky/cuda/tiled/attempt.cuh"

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

    /* Solves row * L^T = row. Substitution is stable where a product with L's inverse is not. */
    __device__ __forceinline__ void substitute(const triangle<T> &factor)
    {
#pragma unroll
        for (int k = 0; k < strip_width; k++) {
            strip_row weights;
            weights.load(factor.at[k]);
            at[k] *= weights.at[k];
#pragma unroll
            for (int c = k + 1; c < strip_width; c++)
                at[c] = fma(-at[k], weights.at[c], at[c]);
        }
    }

    /* For a whole warp, whose first 16 lanes hold the fragment on the diagonal. It factors that
     * into the triangle, and solves the other lanes' rows on the way. Lanes i and 16 + i pass the
     * fragment's i-th diagonal element, and get its i-th pivot. The reciprocal is NaN for a bad
     * pivot, and for all after it. So many columns are left in the matrix.
     *
     * Every lane works each pivot out for itself, from two elements that it fetched while the last
     * root was being taken. So no exchange lies between one root and the next. */
    __device__ __forceinline__ T factor(T diagonal, int columns, triangle<T> &out)
    {
        T own = 0, pivot = warp_shuffle(diagonal, 0);
#pragma unroll
        for (int k = 0; k < strip_width; k++) {
            /* The branch also keeps the compiler from holding every column's weights at once. */
            if (k == strip_width / 2 && columns <= k) break;
            const int next = min(k + 1, strip_width - 1);
            const T next_diagonal = warp_shuffle(diagonal, next),
                    beside = warp_shuffle(at[k], next);
            const T scale = inverse_root_of(pivot), link = beside * scale;
            if (lane() % strip_width == k) own = pivot;
            pivot = fma(-link, link, next_diagonal);
            at[k] *= scale;
            diagonal = fma(-at[k], at[k], diagonal);
            if (lane() < strip_width) out.at[k][lane()] = lane() == k ? scale : at[k];
            __syncwarp();
            strip_row weights;
            weights.load(out.at[k]);
#pragma unroll
            for (int c = k + 1; c < strip_width; c++)
                at[c] = fma(-at[k], c == next ? link : weights.at[c], at[c]);
        }
        return own;
    }

    /* Ends a row of the fragment on the diagonal, which factor leaves with rubbish from there on.
     */
    __device__ __forceinline__ void close(T pivot, T inverse)
    {
        const int own = lane() % strip_width;
        const T on_diagonal = root(pivot, inverse);
#pragma unroll
        for (int c = 0; c < strip_width; c++)
            at[c] = c < own ? at[c] : c == own ? on_diagonal : 0;
    }

  private:
    /* As inverse_root, but without its branches, which would hold up the chain. */
    __device__ __forceinline__ static T inverse_root_of(T pivot)
    {
        if constexpr (Format::scaled) { /* A scaled pivot is doubtful long before it is subnormal.
                                         */
            return inverse_root(pivot, ptx::estimate_rsqrt(pivot));
        } else if constexpr (std::is_same_v<T, double>) {
            const bool tiny = __double2hiint(pivot) < 1 << 20;
            const T guess =
                ptx::estimate_rsqrt(tiny ? pivot * 0x1p64 : pivot) * (tiny ? 0x1p32 : 1);
            const T miss = fma(-pivot * guess, guess, 1.0); /* Halley's step triples the bits. */
            return fma(miss * guess, fma(miss, 0.375, 0.5), guess);
        } else {
            return inverse_root(pivot);
        }
    }
};

} // namespace nd::cholesky
