/* The functions of the int8 ops, and the order of their rows' lists. */
#pragma once

#include "server/engine/op.h"

/* Arguments of the three ops that take floats; only int8_quantize has the second. */
enum { ND_INT8_THRESHOLD, ND_INT8_SCHEME };
enum { ND_INT8_VECTORWISE, ND_INT8_DOUBLE };
/* Arguments of the two ops that take layouts; only convert_layout has the last two. */
enum { ND_INT8_LAYOUT, ND_INT8_MATRIX_SHAPE, ND_INT8_OUT_LAYOUT, ND_INT8_TRANSPOSE };

/* In the order of nd_int8_layout, and ending with NULL. */
extern const char *const nd_int8_layout_names[];

nd_op_function nd_plan_int8_statistics, nd_enqueue_int8_statistics;
nd_op_function nd_plan_int8_quantize, nd_enqueue_int8_quantize;
nd_op_function nd_plan_int8_matmul, nd_enqueue_int8_matmul;
nd_op_function nd_plan_int8_dequantize, nd_enqueue_int8_dequantize;
nd_op_function nd_plan_linear_int8, nd_enqueue_linear_int8;
nd_op_function nd_plan_int8_columns, nd_enqueue_int8_columns;
nd_op_function nd_plan_convert_layout, nd_enqueue_convert_layout;
