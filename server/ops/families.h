/* The rows of each family of ops. Each list ends with a row that has no name. */
#pragma once

#include "server/engine/op.h"

extern const nd_op nd_cholesky_ops[], nd_blockwise_ops[], nd_linear_ops[], nd_int8_ops[],
    nd_spmm_ops[], nd_stats_ops[], nd_elementwise_ops[], nd_sparse_ops[], nd_minmax4_ops[],
    nd_fisher_ops[];
