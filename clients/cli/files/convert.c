#include <inttypes.h>

#include "clients/cli/files/files.h"
#include "common/element.h"

static void replace(numd_tensor *tensor, const numd_tensor *successor)
{
    numd_tensor_free(tensor);
    *tensor = *successor;
}

nd_status nd_tensor_cast(numd_tensor *tensor, nd_dtype dtype)
{
    const nd_spec from = nd_spec_of(tensor);
    if (from.dtype == dtype) return nd_ok();
    numd_tensor cast = *tensor;
    cast.dtype = (numd_dtype)dtype;
    if (numd_tensor_alloc(&cast)) return nd_no_host_memory();

    const int64_t count = nd_shape_count(&from.shape);
    for (int64_t i = 0; i < count; i++) {
        if (nd_cast_element(dtype, cast.data, from.dtype, tensor->data, i)) continue;
        numd_tensor_free(&cast);
        return nd_fail(ND_BAD_ARGUMENT, "element %" PRId64 " is %.17g, which %s cannot hold", i,
                       nd_load_real(from.dtype, tensor->data, i), nd_dtype_name(dtype));
    }
    replace(tensor, &cast);
    return nd_ok();
}

nd_status nd_tensor_from_column_major(numd_tensor *tensor)
{
    numd_tensor rows = *tensor;
    if (numd_tensor_alloc(&rows)) return nd_no_host_memory();
    const int64_t size = nd_dtype_size((nd_dtype)rows.dtype), bytes = numd_tensor_bytes(&rows);
    int64_t stride[NUMD_MAX_RANK] = {size}, index[NUMD_MAX_RANK] = {0};
    for (int axis = 1; axis < rows.rank; axis++)
        stride[axis] = stride[axis - 1] * rows.shape[axis - 1];

    for (int64_t to = 0, from = 0; to < bytes; to += size) {
        memcpy((char *)rows.data + to, (const char *)tensor->data + from, size);
        for (int axis = rows.rank - 1; axis >= 0; axis--) {
            from += stride[axis];
            if (++index[axis] < rows.shape[axis]) break;
            from -= stride[axis] * index[axis];
            index[axis] = 0;
        }
    }
    replace(tensor, &rows);
    return nd_ok();
}
