#include "kernels/int8/cpu/stages.h"

/* Each thread packs its operands on its own stack. */
static size_t product_workspace(const nd_int8_product *task)
{
    (void)task;
    return 0;
}

const nd_int8_kernels nd_int8_cpu = {

    .quantize = nd_int8_cpu_quantize,
    .take_out_columns = nd_int8_cpu_take_out_columns,
    .count_triples = nd_int8_cpu_count_triples,
    .fill_triples = nd_int8_cpu_fill_triples,
    .product_workspace = product_workspace,
    .multiply = nd_int8_cpu_multiply,
    .dequantize = nd_int8_cpu_dequantize,
    .move = nd_int8_cpu_move,
};
