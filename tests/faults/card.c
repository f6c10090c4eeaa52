/* Hooks that make a real card pass for a lesser one. They hide the attributes that faults_lacks
 * names, and refuse the calls that such a card would refuse. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <string.h>

#include "tests/faults/faults.h"

__typeof__(cudaDeviceGetAttribute) __real_cudaDeviceGetAttribute, __wrap_cudaDeviceGetAttribute;
__typeof__(cudaMemPoolCreate) __real_cudaMemPoolCreate, __wrap_cudaMemPoolCreate;
__typeof__(cudaFreeAsync) __real_cudaFreeAsync, __wrap_cudaFreeAsync;
__typeof__(cudaStreamCreateWithFlags) __real_cudaStreamCreateWithFlags,
    __wrap_cudaStreamCreateWithFlags;
__typeof__(dlsym) __real_dlsym, __wrap_dlsym;

cudaError_t __wrap_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal)
{
    const cudaError_t error = __real_cudaDeviceGetAttribute(value, attribute, ordinal);
    if (attribute == cudaDevAttrMemoryPoolsSupported && faults_lacks("pools")) *value = 0;
    if (attribute == cudaDevAttrIntegrated && faults_lacks("own_memory")) *value = 1;
    return error;
}

cudaError_t __wrap_cudaMemPoolCreate(cudaMemPool_t *out, const struct cudaMemPoolProps *properties)
{
    const bool on_host = properties->location.type != cudaMemLocationTypeDevice;
    if (faults_lacks("pools") || (on_host && faults_lacks("host_pool")))
        return cudaErrorNotSupported;
    return __real_cudaMemPoolCreate(out, properties);
}

cudaError_t __wrap_cudaFreeAsync(void *block, cudaStream_t stream)
{
    return faults_lacks("pools") ? cudaErrorNotSupported : __real_cudaFreeAsync(block, stream);
}

cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags)
{
    if (faults_lacks("queues")) return cudaErrorMemoryAllocation;
    return __real_cudaStreamCreateWithFlags(out, flags);
}

static __typeof__(cuDeviceGetAttribute) *real_attribute;

static CUresult hooked_attribute(int *value, CUdevice_attribute attribute, CUdevice card)
{
    const CUresult error = real_attribute(value, attribute, card);
    if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED && faults_lacks("vmm"))
        *value = 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED &&
        faults_lacks("descriptors"))
        *value = 0;
    return error;
}

/* The daemon looks the driver's functions up by name, where --wrap does not reach. */
void *__wrap_dlsym(void *library, const char *name)
{
    void *function = __real_dlsym(library, name);
    if (!function || strcmp(name, "cuDeviceGetAttribute")) return function;
    real_attribute = (__typeof__(real_attribute))function;
    return (void *)hooked_attribute;
}
