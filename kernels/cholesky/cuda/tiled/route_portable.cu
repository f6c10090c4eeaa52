/* The tiled variant's kernels for any card, on cp.async and mma.sync. */
#include "kernels/cholesky/cuda/tiled/route.cuh"

namespace nd::cholesky
{

const tiled_route portable_route{stages_of<portable_product<halves<1>>>,
                                 stages_of<portable_product<halves<2>>>,
                                 stages_of<portable_product<doubles>>};
const tiled_stages plain_stages = stages_of<portable_product<floats>>;

} // namespace nd::cholesky
