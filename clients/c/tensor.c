#include "clients/c/tensor.h"

#include <stdlib.h>
#include <sys/mman.h>

#define CACHE_LINE 64

static nd_status check_description(const numd_tensor *tensor)
{
    if (!numd_dtype_name(tensor->dtype))
        return nd_fail(ND_BAD_ARGUMENT, "%d is not a numd_dtype", (int)tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > NUMD_MAX_RANK)
        return nd_fail(ND_BAD_ARGUMENT, "a tensor's rank is 0 to %d, not %d", NUMD_MAX_RANK,
                       tensor->rank);
    nd_shape shape = {0};
    for (int i = 0; i < tensor->rank; i++)
        ND_TRY(nd_shape_append(&shape, tensor->shape[i]));
    return nd_shape_check(&shape);
}

numd_status nd_tensor_check(const numd_tensor *tensor)
{
    ND_REQUIRE(tensor);
    ND_CLIENT_TRY(nd_error_adopt(check_description(tensor), NUMD_INVALID));
    if (!tensor->data && numd_tensor_bytes(tensor))
        return nd_error_raise(NUMD_INVALID, "the tensor's data is NULL");
    return NUMD_OK;
}

const char *numd_dtype_name(numd_dtype dtype)
{
    return (unsigned)dtype < ND_DTYPE_COUNT ? nd_dtype_name((nd_dtype)dtype) : NULL;
}

uint64_t numd_tensor_bytes(const numd_tensor *tensor)
{
    if (!tensor || check_description(tensor).code) return 0;
    const nd_spec spec = nd_spec_of(tensor);
    return nd_spec_bytes(&spec);
}

numd_status numd_tensor_alloc(numd_tensor *tensor)
{
    ND_REQUIRE(tensor);
    tensor->data = NULL;
    ND_CLIENT_TRY(nd_error_adopt(check_description(tensor), NUMD_INVALID));
    const uint64_t bytes = numd_tensor_bytes(tensor);
    const bool large = bytes >= 2 * ND_HUGE_PAGE_BYTES;
    if (posix_memalign(&tensor->data, large ? ND_HUGE_PAGE_BYTES : CACHE_LINE, ND_MAX(bytes, 1)))
        return nd_error_no_memory();
    /* Faulting small pages in costs more than receiving the bytes that fill them. */
    if (large) madvise(tensor->data, bytes, MADV_HUGEPAGE);
    return NUMD_OK;
}

void numd_tensor_free(numd_tensor *tensor)
{
    if (!tensor) return;
    free(tensor->data);
    tensor->data = NULL;
}
