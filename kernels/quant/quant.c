#include "kernels/quant/quant.h"

#include "kernels/quant/book.h"

const float *nd_dynamic8_values(void)
{
    return nd_dynamic_books()->values;
}
