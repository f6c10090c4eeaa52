#include <float.h>

#include "server/ops/families.h"
#include "server/ops/int8/ops.h"

// clang-format off
#define X_INPUT {"x", "[..., rows, columns], or one row; finite f32, f16 or bf16", ND_FLOATS}
#define THRESHOLD(usual) \
    {"threshold", ND_ARGUMENT_REAL, {.real = (usual)}, .min = 0, .max = FLT_MAX, \
     .doc = "an element of x whose magnitude is at least this is an outlier; with 0, none is"}
#define ROW_ABSMAX_OUTPUT \
    {"row_absmax", "[..., rows], f32: each row's largest magnitude apart from outliers, or 0"}
#define BIAS_DOC "added to every row; zeros by default"
#define STORED_INPUT \
    {"a", "[..., rows, columns] in the layout row, and otherwise [..., stored size]; i8, or " \
          "other integers, which become i32", ND_INTEGERS, .adapts = true}
#define LAYOUT_ARGUMENTS \
    {"layout", ND_ARGUMENT_CHOICE, .choices = nd_int8_layout_names, .doc = "how a is stored"}, \
    {"matrix_shape", ND_ARGUMENT_SHAPE, .absence = ND_INFERRED, \
     .doc = "[rows, columns] of each matrix of a; needed unless its layout is row"}

const nd_op nd_int8_ops[] = {
    {.name = "int8_statistics",
     .doc = "Finds the largest magnitude of each row and column, and counts each row's outliers.",
     .inputs = (const nd_port[]){X_INPUT, {0}},
     .arguments = (const nd_argument[]){THRESHOLD(0), {0}},
     .outputs = (const nd_port[]){
         ROW_ABSMAX_OUTPUT,
         {"col_absmax", "[..., columns], f32: the same for each column"},
         {"row_outliers", "[..., rows], i64: how many outliers each row holds"}, {0}},
     .plan = nd_plan_int8_statistics, .enqueue = nd_enqueue_int8_statistics},

    {.name = "int8_quantize",
     .doc = "Rounds x * 127 / absmax to i8, ties to even, and sets the outliers apart.",
     .inputs = (const nd_port[]){X_INPUT, {0}},
     .arguments = (const nd_argument[]){
         THRESHOLD(0),
         {"scheme", ND_ARGUMENT_CHOICE,
          .choices = (const char *const[]){"vectorwise", "double", NULL},
          .doc = "vectorwise scales by row, and zeroes every column that holds an outlier in any "
                 "matrix; double scales by row and also by column, and zeroes only the outliers"},
         {0}},
     .outputs = (const nd_port[]){
         {"q", "i8, shaped like x: scaled by row_absmax"},
         ROW_ABSMAX_OUTPUT,
         {"outlier_columns", "vectorwise: the zeroed columns, ascending; i64", .optional = true},
         {"q_col", "double: i8, shaped like x and scaled by col_absmax", .optional = true},
         {"col_absmax", "double: [..., columns], f32; as row_absmax, for each column",
          .optional = true},
         {"rows", "double: each outlier's row, counted through the batch and ascending; i32",
          .optional = true},
         {"columns", "double: each outlier's column, ascending within a row; i32", .optional = true},
         {"values", "double: each outlier's value, in the dtype of x", .optional = true}, {0}},
     .plan = nd_plan_int8_quantize, .enqueue = nd_enqueue_int8_quantize},

    {.name = "int8_matmul",
     .doc = "Multiplies i8 matrices exactly, with an inner dimension k of up to 131071.",
     .inputs = (const nd_port[]){
         {"a", "[..., m, k], i8", ND_INTEGERS, .adapts = true, .reread = true},
         {"b", "[..., k, n], i8; one without batch dimensions serves every batch", ND_INTEGERS,
          .adapts = true, .reread = true},
         {"row_scale", "[..., m] or [m], finite: multiplies the sums of an i8 result; 1 by default",
          ND_FLOATS, .adapts = true, .optional = true}, {0}},
     .arguments = (const nd_argument[]){
         {"transpose_a", ND_ARGUMENT_BOOL, .doc = "a is [..., k, m]"},
         {"transpose_b", ND_ARGUMENT_BOOL,
          .doc = "b is [..., n, k], like a linear layer's weight; this needs no transposed copy"},
         {"out_dtype", ND_ARGUMENT_DTYPE, .absence = ND_INFERRED,
          .doc = "i32 or i8; by default i8 with row_scale, and i32 without"},
         {0}},
     .outputs = (const nd_port[]){
         {"y", "[..., m, n]: the sums; as i8, scaled, rounded and clamped to -128..127"}, {0}},
     .plan = nd_plan_int8_matmul, .enqueue = nd_enqueue_int8_matmul},

    {.name = "int8_dequantize",
     .doc = "Gives x = q * (row_absmax / 127) * (col_absmax / 127) + bias. Codes take the one "
            "absmax that made them, and a product takes one from each operand.",
     .inputs = (const nd_port[]){
         {"q", "[..., m, n], or one row; i8 or i32", ND_INTEGERS, .adapts = true},
         {"row_absmax", "[..., m] or [m]; for a product, that of the rows of a", ND_FLOATS,
          .adapts = true, .optional = true},
         {"col_absmax", "[..., n] or [n]; for a product with transpose_b, that of the rows of b",
          ND_FLOATS, .adapts = true, .optional = true},
         {"bias", "[..., n] or [n], " BIAS_DOC, ND_FLOATS, .adapts = true, .optional = true}, {0}},
     .arguments = (const nd_argument[]){
         {"out_dtype", ND_ARGUMENT_DTYPE, {.dtype = ND_F32}, .doc = "f32, f16 or bf16"}, {0}},
     .outputs = (const nd_port[]){{"x", "shaped like q; computed in f32 and rounded once"}, {0}},
     .plan = nd_plan_int8_dequantize, .enqueue = nd_enqueue_int8_dequantize},

    {.name = "linear_int8",
     .doc = "A linear layer by LLM.int8: y = x * W^T + bias, with W = q * row_absmax / 127. Columns "
            "of x that hold an outlier are multiplied in f32, and the rest in i8.",
     .inputs = (const nd_port[]){
         {"x", "[..., k] with k up to 131071; finite f32, f16 or bf16", ND_FLOATS, .reread = true},
         {"q", "[n, k], i8: what int8_quantize gives for the weight", ND_INTEGERS,
          .adapts = true, .reread = true},
         {"row_absmax", "[n]: the scales that go with q", ND_FLOATS, .adapts = true},
         {"bias", "[n], " BIAS_DOC, ND_FLOATS, .adapts = true, .optional = true}, {0}},
     .arguments = (const nd_argument[]){THRESHOLD(6), {0}},
     .outputs = (const nd_port[]){{"y", "[..., n], in the dtype of x"}, {0}},
     .plan = nd_plan_linear_int8, .enqueue = nd_enqueue_linear_int8},

    {.name = "int8_columns",
     .doc = "Extracts columns, such as those of outliers, from integer matrices in any layout.",
     .inputs = (const nd_port[]){
         STORED_INPUT,
         {"indices", "[count], integers from 0, in any order and with repeats", ND_INTEGERS,
          .adapts = true}, {0}},
     .arguments = (const nd_argument[]){LAYOUT_ARGUMENTS, {0}},
     .outputs = (const nd_port[]){{"values", "[..., rows, count], row-major"}, {0}},
     .plan = nd_plan_int8_columns, .enqueue = nd_enqueue_int8_columns},

    {.name = "convert_layout",
     .doc = "Converts integer matrices between row-major, column-major and bitsandbytes' tiled "
            "layouts. Those pad the columns to a multiple of 32, and col_turing and col_ampere "
            "the rows to one of 8 and 32.",
     .inputs = (const nd_port[]){STORED_INPUT, {0}},
     .arguments = (const nd_argument[]){
         LAYOUT_ARGUMENTS,
         {"out_layout", ND_ARGUMENT_CHOICE, .choices = nd_int8_layout_names,
          .doc = "how the result is stored"},
         {"transpose", ND_ARGUMENT_BOOL, .doc = "stores the transpose of each matrix"},
         {0}},
     .outputs = (const nd_port[]){
         {"a", "[..., rows, columns] in the layout row, and otherwise [..., stored size] with "
               "zeros for padding"}, {0}},
     .plan = nd_plan_convert_layout, .enqueue = nd_enqueue_convert_layout},
    {0},
};
// clang-format on
