#include "kernels/int8/cuda/stages.cuh"

const nd_int8_kernels nd_int8_cuda = {
    nd::int8::quantize,          nd::int8::take_out_columns,
    nd::int8::count_triples,     nd::int8::fill_triples,
    nd::int8::product_workspace, nd::int8::multiply,
    nd::int8::dequantize,        nd::int8::move,
};
