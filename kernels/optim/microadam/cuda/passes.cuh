/* The passes of plan.h on the card. After a refusal, each finds the verdict and does nothing. */
#pragma once

#include "kernels/optim/microadam/cuda/tile.cuh"
#include "kernels/optim/microadam/plan.h"

namespace nd::microadam
{

nd_status choose(nd_stream *stream, const nd_microadam_plan &plan);
nd_status replace_error(nd_stream *stream, const nd_microadam_plan &plan, bool fading);
nd_status apply(nd_stream *stream, const nd_microadam_plan &plan);

/* gradient + error, from a start that is a multiple of 8. */
struct sums {
    float_array grads;
    decoder errors;
    nd_grad_factors factors;
    bool narrow, in_pairs;

    __device__ sums(const nd_microadam_record &record, nd_grad_factors of_task, int64_t start)
        : grads(record.tensor.grad_dtype, record.tensor.grad, start), errors(record.error, start),
          factors(of_task), narrow(record.arithmetic == ND_BF16),
          in_pairs(narrow && factors.unscale == 1 && factors.clip == 1)
    {
    }

    /* A thread asks for one octet at a time, which alone would not keep memory busy. */
    __device__ void prefetch(int length, int rank, int threads) const
    {
        ptx::prefetch(grads.data, length * static_cast<int>(nd_dtype_size(grads.dtype)), rank,
                      threads);
        ptx::prefetch(errors.codes, length / 2, rank, threads);
    }

    /* add<true> for bf16 gradients that are not scaled. Rounding a sum of two bf16 values once is
     * the same as rounding it to f32 first. */
    __device__ static octet add_pairs(packed_octet grads, const octet &error)
    {
        const __nv_bfloat162 most = __float2bfloat162_rn(ND_BF16_MAX);
        for (int j = 0; j < octet_size; j += 2) {
            __nv_bfloat162_raw pair;
            memcpy(&pair, &grads.words[j / 2], sizeof pair);
            const auto sum = __hadd2(pair, __floats2bfloat162_rn(error.at[j], error.at[j + 1]));
            pair = __hmax2_nan(__hmin2_nan(sum, most), __hneg2(most));
            memcpy(&grads.words[j / 2], &pair, sizeof pair);
        }
        return grads.unpack();
    }

    template <bool Narrow>
    __device__ float add(float grad, float error) const
    {
        if (!Narrow) return nd_with_error(grad, factors, error);
        return nd_round_to_bf16(nd_with_error(grad, factors, nd_round_to_bf16(error)));
    }

    __device__ float at(int i) const
    {
        const float grad = grads.at(i), error = errors.at(i);
        return narrow ? add<true>(grad, error) : add<false>(grad, error);
    }

    __device__ octet load(int i, int count) const
    {
        const packed_octet loaded = grads.load(i, count);
        const octet error = errors.load(i, count);
        if (in_pairs && loaded.dtype == ND_BF16) return add_pairs(loaded, error);
        octet out = loaded.unpack();
        if (narrow)
            for (int j = 0; j < octet_size; j++)
                out.at[j] = add<true>(out.at[j], error.at[j]);
        else
            for (int j = 0; j < octet_size; j++)
                out.at[j] = add<false>(out.at[j], error.at[j]);
        return out;
    }
};

} // namespace nd::microadam
