/* From a dtype or a size that is known at run time to a kernel's template argument. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/dtype.h"
#include "common/status.h"

namespace nd
{

template <typename T>
constexpr nd_dtype dtype_of = std::is_same_v<T, float>           ? ND_F32
                              : std::is_same_v<T, double>        ? ND_F64
                              : std::is_same_v<T, __half>        ? ND_F16
                              : std::is_same_v<T, __nv_bfloat16> ? ND_BF16
                              : std::is_same_v<T, int8_t>        ? ND_I8
                                                                 : ND_I32;

template <nd_dtype Dtype>
using element_of = std::conditional_t<Dtype == ND_F32, float, uint16_t>;

/* The widest load or store. */
template <typename T>
struct alignas(16) packet {
    static constexpr int width = 16 / sizeof(T);
    T value[width];
};

/* Calls visit with a value of the listed type that dtype names, or else of the last. */
template <typename T, typename... Others, typename Visit>
nd_status with_dtype(nd_dtype dtype, Visit visit)
{
    if constexpr (sizeof...(Others) > 0) {
        if (dtype != dtype_of<T>) return with_dtype<Others...>(dtype, visit);
    }
    return visit(T{});
}

/* Without a list, the types are f32, f16 and bf16. */
template <typename Visit>
nd_status with_dtype(nd_dtype dtype, Visit visit)
{
    return with_dtype<float, __half, __nv_bfloat16>(dtype, visit);
}

/* Calls visit with the first of the ascending constants that is not below value, or else with the
 * last, as an integral_constant. */
template <auto First, auto... Larger, typename Value, typename Visit>
nd_status with_constant(Value value, Visit visit)
{
    if constexpr (sizeof...(Larger) > 0) {
        if (value > First) return with_constant<Larger...>(value, visit);
    }
    return visit(std::integral_constant<decltype(First), First>{});
}

} // namespace nd
