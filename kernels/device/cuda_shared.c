#include "kernels/device/cuda_shared.h"

#include <cuda.h>
#include <dlfcn.h>
#include <string.h>

#include "common/parse.h"

/* Looked up at run time, since linking the driver would keep the daemon from starting without it.
 */
static struct {
    __typeof__(cuGetErrorString) *describe;
    __typeof__(cuDeviceGet) *card;
    __typeof__(cuDeviceGetAttribute) *attribute;
    __typeof__(cuMemGetAllocationGranularity) *granularity;
    __typeof__(cuMemCreate) *create;
    __typeof__(cuMemRelease) *release;
    __typeof__(cuMemAddressReserve) *reserve;
    __typeof__(cuMemAddressFree) *unreserve;
    __typeof__(cuMemMap) *map;
    __typeof__(cuMemUnmap) *unmap;
    __typeof__(cuMemSetAccess) *set_access;
    __typeof__(cuMemExportToShareableHandle) *export_handle;
} driver;

static CUmemAllocationProp properties = {
    .type = CU_MEM_ALLOCATION_TYPE_PINNED,
    .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
};

static nd_status check(CUresult error, const char *doing)
{
    if (error == CUDA_SUCCESS) return nd_ok();
    const char *cause = NULL;
    driver.describe(error, &cause);
    return nd_fail(error == CUDA_ERROR_OUT_OF_MEMORY ? ND_OUT_OF_MEMORY : ND_DEVICE_ERROR, "%s: %s",
                   doing, cause ? cause : "unknown error");
}

static bool find_functions(void)
{
    const struct {
        const char *name;
        void *cell;
    } entries[] = {
        {"cuGetErrorString", &driver.describe},
        {"cuDeviceGet", &driver.card},
        {"cuDeviceGetAttribute", &driver.attribute},
        {"cuMemGetAllocationGranularity", &driver.granularity},
        {"cuMemCreate", &driver.create},
        {"cuMemRelease", &driver.release},
        {"cuMemAddressReserve", &driver.reserve},
        {"cuMemAddressFree", &driver.unreserve},
        {"cuMemMap", &driver.map},
        {"cuMemUnmap", &driver.unmap},
        {"cuMemSetAccess", &driver.set_access},
        {"cuMemExportToShareableHandle", &driver.export_handle},
    };
    void *library = dlopen("libcuda.so.1", RTLD_NOW); /* the runtime has it loaded, for good */
    for (size_t i = 0; i < ND_COUNT(entries); i++) {
        void *function = library ? dlsym(library, entries[i].name) : NULL;
        if (!function) return false;
        memcpy(entries[i].cell, &function, sizeof function);
    }
    return true;
}

static bool supports(int ordinal, CUdevice_attribute feature)
{
    CUdevice card = 0;
    int supported = 0;
    return driver.card(&card, ordinal) == CUDA_SUCCESS &&
           driver.attribute(&supported, feature, card) == CUDA_SUCCESS && supported;
}

size_t nd_cuda_shared_open(int ordinal)
{
    properties.location.id = ordinal;
    size_t granule = 0;
    const bool maps =
        find_functions() &&
        supports(ordinal, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
        supports(ordinal, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) &&
        driver.granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM) == CUDA_SUCCESS;
    return maps ? granule : 0;
}

static nd_status map(CUmemGenericAllocationHandle handle, size_t bytes, CUdeviceptr *out)
{
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ND_TRY(check(driver.reserve(out, bytes, 0, 0, 0), "reserving addresses"));
    CUresult error = driver.map(*out, bytes, 0, handle, 0);
    if (error == CUDA_SUCCESS) {
        error = driver.set_access(*out, bytes, &access, 1);
        if (error != CUDA_SUCCESS) driver.unmap(*out, bytes);
    }
    if (error != CUDA_SUCCESS) driver.unreserve(*out, bytes);
    return check(error, "mapping GPU memory");
}

nd_status nd_cuda_shared_alloc(size_t bytes, nd_shared *out)
{
    CUmemGenericAllocationHandle handle;
    const CUresult error = driver.create(&handle, bytes, &properties, 0);
    if (error == CUDA_ERROR_OUT_OF_MEMORY)
        return nd_fail(ND_OUT_OF_MEMORY, "the GPU has no room for %s more",
                       nd_size_show(bytes).text);
    ND_TRY(check(error, "allocating mappable memory"));

    CUdeviceptr address = 0;
    const nd_status st = map(handle, bytes, &address);
    if (st.code) driver.release(handle);
    *out = (nd_shared){.bytes = bytes, .handle = handle};
    memcpy(&out->data, &address, sizeof out->data);
    return st;
}

void nd_cuda_shared_free(const nd_shared *shared)
{
    driver.unmap((CUdeviceptr)shared->data, shared->bytes);
    driver.unreserve((CUdeviceptr)shared->data, shared->bytes);
    driver.release(shared->handle);
}

nd_status nd_cuda_shared_export(const nd_shared *shared, int *descriptor)
{
    return check(
        driver.export_handle(descriptor, shared->handle, properties.requestedHandleTypes, 0),
        "exporting GPU memory");
}
