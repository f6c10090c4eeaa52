#include "kernels/device/backends.h"

nd_status nd_device_open(nd_backend backend, int ordinal, nd_device **out)
{
    if (backend == ND_BACKEND_CPU) return nd_cpu_open(out);
#ifdef ND_HAVE_CUDA
    return nd_cuda_open(ordinal, out);
#else
    return nd_fail(ND_UNAVAILABLE, "this build has no CUDA back end, so it cannot use GPU %d",
                   ordinal);
#endif
}

const char *nd_backend_name(nd_backend backend)
{
    return backend == ND_BACKEND_CUDA ? "cuda" : "cpu";
}

const char *nd_priority_name(nd_priority priority)
{
    return priority == ND_LOW ? "low" : priority == ND_HIGH ? "high" : "normal";
}
