/* The CUDA back end's table, and the kernels that nest a tensor's absmax.
 *
 * Mapping: thread t of T takes the absmax of blocks t, t+T, t+2T...
 * Traffic: a few bytes for each block of 32 elements or more, so the kernels are plain.
 * Bound:   the launches themselves, and for large tensors memory.
 * Order:   the mean is summed in f64, by a launch whose shape depends on the count alone. */
#include "kernels/quant/cuda/tiles.cuh"

namespace nd::quant
{
namespace
{

constexpr int most_sums = 1024;
static_assert(most_sums * sizeof(double) <= ND_QUANT_WORKSPACE);

/* Every thread gets the block's total. A kernel calls it once. */
__device__ double block_total(double value)
{
    __shared__ double warp_totals[warps];
    value = sum_over_warp(value);
    if (threadIdx.x % warp_size == 0) warp_totals[threadIdx.x / warp_size] = value;
    __syncthreads();
    double total = 0;
    for (const double each : warp_totals)
        total += each;
    return total;
}

__global__ void sum_kernel(int64_t count, const float *absmax, double *sums)
{
    double sum = 0;
#pragma unroll 4
    for (int64_t i = grid_index(); i < count; i += grid_stride())
        sum += absmax[i];
    sum = block_total(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

/* In sum_kernel's shape. Each block adds up the sums for itself, which saves a launch. */
__global__ void subtract_kernel(int64_t count, float *absmax, const double *sums, float *offset)
{
    double sum = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += threads)
        sum += sums[i];
    const auto mean = static_cast<float>(block_total(sum) / static_cast<double>(count));
    if (grid_index() == 0) *offset = mean;
    for (int64_t i = grid_index(); i < count; i += grid_stride())
        absmax[i] -= mean;
}

__device__ void expand_block(const nd_nested *nested, float *absmax, int64_t i)
{
    absmax[i] = nd_nested_absmax(nested, i);
}

nd_status centre(nd_stream *stream, int64_t count, float *absmax, float *offset, void *workspace)
{
    const launch_shape shape = {
        static_cast<unsigned>(ND_MIN(nd_ceil_div(count, threads), most_sums)), threads};
    auto *sums = static_cast<double *>(workspace);
    ND_TRY(launch<sum_kernel>(stream, shape, count, absmax, sums));
    return launch<subtract_kernel>(stream, shape, count, absmax, sums, offset);
}

nd_status cap(nd_stream *stream, const nd_nested *nested, nd_dtype dtype)
{
    return launch_items<nd_cap_nested>(stream, nested->centred.count, elements_per_launch, *nested,
                                       dtype);
}

nd_status expand(nd_stream *stream, const nd_nested *nested, float *absmax)
{
    return launch_items<expand_block>(stream, nested->centred.count, elements_per_launch, *nested,
                                      absmax);
}

} // namespace
} // namespace nd::quant

const nd_quant_kernels nd_quant_cuda = {nd::quant::encode, nd::quant::decode, nd::quant::centre,
                                        nd::quant::cap, nd::quant::expand};
