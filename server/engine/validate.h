/* Checks and conversions that ops on weights and gradients share. name is the input's, for errors.
 *
 * An input may be a mapped buffer that another process is writing. So whatever a kernel has to
 * trust is checked on its way into a copy, and never where it lies. */
#pragma once

#include "kernels/sparse/sparse.h"
#include "server/engine/operand.h"

/* nd_value_convert, with the name in its error. */
nd_status nd_take_as(nd_scratch *scratch, const char *name, nd_value *value, nd_dtype dtype);
/* Leaves f16 and bf16 as they are, and converts everything else to f32. */
nd_status nd_take_floats(nd_scratch *scratch, const char *name, nd_value *value);
/* Refuses floats and bools. A bare list or an empty tensor has no telling dtype, and becomes i64.
 */
nd_status nd_take_integers(nd_scratch *scratch, const char *name, nd_value *value);
/* Refuses all but f32, f16 and bf16. */
nd_status nd_check_float_dtype(const char *name, nd_dtype dtype);

/* For calls whose time the quota does not bound, because it grows far faster than their memory. */
#define ND_MOST_WORK 0x1p50
nd_status nd_check_work(const char *what, double multiply_adds);

/* Waits for the stream, and reads element i. */
nd_status nd_fetch_real(nd_scratch *scratch, const nd_tensor *tensor, int64_t i, double *out);

/* A word that kernels lower to the index of the first element at fault. */
nd_status nd_first_bad_open(nd_scratch *scratch, nd_block **word);
/* Waits for the stream. *out is -1 if no element was at fault. */
nd_status nd_first_bad_read(nd_scratch *scratch, const nd_block *word, int64_t *out);
/* Succeeds if no element was at fault, and otherwise says "<name>: element 3 is nan, <why>". */
nd_status nd_first_bad_refuse(nd_scratch *scratch, const nd_block *word, const char *name,
                              const nd_tensor *tensor, const char *why);

/* *out is the flat index of the first NaN in a tensor of f32, f16 or bf16, or -1. */
nd_status nd_find_nan(nd_scratch *scratch, const nd_tensor *tensor, int64_t *out);

/* Whole rows of pattern, of any integer dtype, as a new block of uint16_t that are all within
 * their blocks. i16 is read as unsigned, which is how state files hold indices. */
nd_status nd_indices_narrow(nd_scratch *scratch, const char *name, nd_value *indices,
                            const nd_pattern *pattern, nd_block **out);
/* The same for a tensor that nd_take_integers has passed, into memory of the caller's. */
nd_status nd_indices_narrow_into(nd_scratch *scratch, const char *name, const nd_tensor *given,
                                 const nd_pattern *pattern, uint16_t *out);
/* A block of uint16_t as a new i32 tensor. */
nd_status nd_indices_widen(nd_scratch *scratch, const nd_block *indices, const nd_shape *shape,
                           nd_tensor *out);
