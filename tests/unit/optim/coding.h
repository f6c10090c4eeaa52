/* The reference's model of 8-bit state, in float64. It shares only the books with the kernels. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* One block of one array. A state array that is neither a square nor a mean is a momentum. */
typedef struct {
    bool is_square, is_mean, is_slow, unsigned_book;
    int64_t step;
    double scale;
} array_coding;

/* The scale that the block should have, whatever it has. */
double scale_of_block(array_coding c, double least_square, double absmax);
double value_of_code(array_coding c, int code);
/* element counts from the start of the tensor. */
int code_of_value(array_coding c, double x, int64_t element);
