#include "kernels/common/cuda/launch.cuh"

namespace
{
const nd::kernel_entry *kernels; /* written only before main */
}

nd::kernel_entry::kernel_entry(const void *kernel, int built_for) noexcept
    : function(kernel), capability(built_for), next(kernels)
{
    kernels = this;
}

nd_status nd_cuda_load_kernels(const nd_device *device)
{
    for (const nd::kernel_entry *entry = kernels; entry; entry = entry->next) {
        if (entry->capability != nd::any_capability && entry->capability != device->capability)
            continue;
        cudaFuncAttributes attributes;
        ND_TRY(nd_cuda_check(cudaFuncGetAttributes(&attributes, entry->function),
                             "loading the kernels"));
        const int dynamic = static_cast<int>(device->shared_per_block - attributes.sharedSizeBytes);
        ND_TRY(nd_cuda_check(cudaFuncSetAttribute(entry->function,
                                                  cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                  dynamic),
                             "raising a kernel's shared memory"));
    }
    return nd_ok();
}
