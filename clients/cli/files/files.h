/* Tensor files as people have them: .npy, safetensors, JSON, Matrix Market and delimited text. */
#pragma once

#include <stdio.h>

#include "clients/c/tensor_list.h"

typedef enum {
    ND_FILE_UNKNOWN,
    ND_FILE_NPY,
    ND_FILE_SAFETENSORS,
    ND_FILE_JSON,
    ND_FILE_MARKET,
    ND_FILE_CSV,
    ND_FILE_TSV,
    ND_FILE_TEXT,
} nd_file_kind;

/* By its extension, in any case. */
nd_file_kind nd_file_kind_of(const char *path);

typedef enum { ND_DETECT, ND_YES, ND_NO } nd_choice;

/* How to read text. At {0}, everything is detected. */
typedef struct {
    char separator; /* a space stands for any run of blanks */
    char decimal;   /* '.' or ',' */
    nd_choice header, labels;
    int64_t skip; /* lines at the top */
    bool sum_duplicates;

    /* What the command needs, which settles whether a run of 0, 1, 2 is data. */
    bool square;
    int64_t rows; /* 0 for any number */

    nd_text *warnings; /* gets a line for each reading that could be wrong; must not be NULL */
} nd_read_options;

/* Fills *out, which the caller clears whatever the outcome, with row-major tensors. Text gives one
 * f64 matrix. "-" is standard input. Messages do not name the file. */
nd_status nd_file_read(const char *path, const nd_read_options *options, nd_tensor_list *out);

/* Writes by the path's extension: safetensors and JSON take all the tensors, the others the first.
 * The file is replaced in one step, or not at all. */
nd_status nd_file_write(const char *path, const nd_encoder_tensor *tensors, size_t count);

/* A line for each row, and a blank line between matrices. */
void nd_tensor_print(FILE *out, const nd_encoder_tensor *tensor, char separator);

/* Both replace tensor's data, and leave it alone on failure. */

/* bad_argument, with its position, if a value would lose more than rounding. */
nd_status nd_tensor_cast(numd_tensor *tensor, nd_dtype dtype);
/* The data is that of the tensor with its axes reversed; makes it row-major. */
nd_status nd_tensor_from_column_major(numd_tensor *tensor);
