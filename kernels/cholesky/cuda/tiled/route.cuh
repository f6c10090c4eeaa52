/* Builds both stages of the tiled variant for a product. */
#pragma once

#include "kernels/cholesky/cuda/tiled/flow.cuh"
#include "kernels/cholesky/cuda/tiled/wide.cuh"

namespace nd::cholesky
{

template <typename Product>
constexpr tiled_stages stages_of{flow::run<Product>, wide::run<Product>, Product::format::cost};

} // namespace nd::cholesky
