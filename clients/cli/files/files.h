/* Tensor files as people have them: .npy, .npz, safetensors, JSON, Matrix Market and delimited
 * text, any of them gzipped. */
#pragma once

#include <stdio.h>

#include "clients/c/tensor_list.h"
#include "clients/cli/files/labels.h"

typedef enum {
    ND_FILE_UNKNOWN,
    ND_FILE_NPY,
    ND_FILE_SAFETENSORS,
    ND_FILE_JSON,
    ND_FILE_MARKET,
    ND_FILE_CSV,
    ND_FILE_TSV,
    ND_FILE_TEXT,
    ND_FILE_NPZ, /* this and the next are read, but not written */
    ND_FILE_GZIP,
} nd_file_kind;

/* By its last extension, in any case. */
nd_file_kind nd_file_kind_of(const char *path);

static inline bool nd_file_holds_several(nd_file_kind kind)
{
    return kind == ND_FILE_SAFETENSORS || kind == ND_FILE_JSON;
}

typedef enum { ND_DETECT, ND_YES, ND_NO } nd_choice;

/* How to read text. At {0}, everything is detected. */
typedef struct {
    char separator; /* a space stands for any run of blanks */
    char decimal;   /* '.' or ',' */
    nd_choice header, labels;
    int64_t skip; /* lines at the top */
    bool sum_duplicates;

    /* What the command needs, which settles readings that could go two ways. */
    bool square;            /* a matrix to factor, whose blank triangle mirrors the other */
    bool triangular;        /* with square: a factor, whose blank triangle is zero */
    bool beside_right_side; /* with square: the command reads a right-hand side too */
    bool right_side;
    int64_t rows;          /* of a right-hand side; 0 for any number */
    bool shape_is_checked; /* the daemon takes only one shape, so a misreading cannot pass */
    bool integers;         /* the values will be cast to integers, so they must be exact */
    const char *wanted;    /* if an .npz file has this array, its others are not read; or NULL */

    nd_text *warnings; /* gets a line for what was inferred or left out; must not be NULL */
    nd_labels *found;  /* gets delimited text's labels, unless it is NULL; the caller clears it */
} nd_read_options;

/* Fills *out, which the caller clears whatever the outcome, with row-major tensors. Text gives one
 * f64 matrix. "-" is standard input. Messages do not name the file. */
nd_status nd_file_read(const char *path, const nd_read_options *options, nd_tensor_list *out);

/* Reads a program likewise: JSON, or safetensors with the JSON under the metadata key "numd". The
 * caller frees *json, which is UTF-8 and not yet parsed, and clears *inputs whatever the outcome.
 */
nd_status nd_file_read_program(const char *path, nd_text *json, nd_tensor_list *inputs);

/* Writes by the path's extension: safetensors and JSON take all the tensors, the others the first.
 * The file is replaced in one step, or not at all. labels are the first tensor's, or NULL, and only
 * delimited text holds them. */
nd_status nd_file_write(const char *path, const nd_encoder_tensor *tensors, size_t count,
                        const nd_labels *labels);

/* A line for each row, and a blank line between matrices. labels may be NULL. Each of its lists is
 * empty, or has a label for every row or column of a matrix or a vector. */
void nd_tensor_print(FILE *out, const nd_encoder_tensor *tensor, char separator,
                     const nd_labels *labels);

/* Both replace tensor's data, and leave it alone on failure. */

/* bad_argument, with its position, if a value would lose more than rounding. */
nd_status nd_tensor_cast(numd_tensor *tensor, nd_dtype dtype);
/* The data is that of the tensor with its axes reversed; makes it row-major. */
nd_status nd_tensor_from_column_major(numd_tensor *tensor);
