/* One thread stores to an address that is never mapped, which poisons the context. */
#include "kernels/common/cuda/launch.cuh"
#include "tests/faults/faults.h"

namespace
{

__global__ void store_kernel(int *address)
{
    *address = 1;
}

} // namespace

nd_status faults_touch_nowhere(nd_stream *stream)
{
    return nd::launch<store_kernel>(stream, {1, 1}, static_cast<int *>(nullptr));
}
