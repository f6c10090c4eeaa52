/* An op is a row of a table. Reading a call, checking it and GET /v1/ops all follow from the row,
 * so adding an op takes a row, its run function and its kernels. */
#pragma once

#include "server/engine/argument.h"
#include "server/engine/operand.h"

enum { ND_MAX_INPUTS = 10, ND_MAX_ARGUMENTS = 12, ND_MAX_OUTPUTS = 8, ND_MAX_NOTES = 2 };

/* An input or an output. Lists of them end with one that has no name. */
typedef struct {
    const char *name;
    const char *doc;
    bool adapts; /* an input that, as a bare list, takes its dtype from the others */
    /* An input that may be left out, and then has no block; or an output that only some arguments
     * bring. */
    bool optional;
    /* An input that kernels read many times over. From a cell, each reading crosses the bus, so
     * beside a large input it is first copied to the device. */
    bool reread;
} nd_port;

/* A figure for callers whose reply holds only the first output; it is sent as X-Numd-<name>. */
typedef struct {
    const char *name;
    double value;
} nd_note;

/* The reply of an op that has no outputs. */
typedef struct {
    nd_text json;
    bool created; /* its subject is new */
} nd_report;

/* What a run function works with. The arrays are in the order of the row's lists. */
typedef struct {
    nd_scratch *scratch;
    const char *subject; /* for an op of a resource, such as a pruner, that one's name */
    nd_value inputs[ND_MAX_INPUTS];
    const nd_scalar *arguments;
    /* Lent by the scratch, or a reusable input. An optional one may be left without a block. */
    nd_tensor outputs[ND_MAX_OUTPUTS];
    nd_note notes[ND_MAX_NOTES];
    nd_report *report;
} nd_frame;

typedef struct {
    const char *name;
    const char *doc;
    const nd_port *inputs;
    const nd_argument *arguments;
    const nd_port *outputs;
    /* Checks shapes and dtypes, and queues the work. It changes no buffer, and if the op has
     * outputs nothing else that is saved either, so a save can go on beside it. */
    nd_status (*run)(nd_frame *frame);
} nd_op;

/* Each family's rows, ending with one that has no name. */
extern const nd_op nd_cholesky_ops[], nd_blockwise_ops[], nd_sparse_ops[], nd_minmax4_ops[],
    nd_fisher_ops[];
extern const nd_op nd_stats_ops[], nd_elementwise_ops[];
extern const nd_op nd_linear_ops[], nd_spmm_ops[], nd_int8_ops[];

nd_status nd_op_find(const char *name, const nd_op **out);
/* Has print append something for each op, with commas between. */
void nd_ops_print_each(void (*print)(const nd_op *op, const char *family, nd_text *out),
                       nd_text *out);
/* Appends the whole table as a JSON list. */
void nd_ops_describe(nd_text *out);
/* Once, before the first call: takes the costs that would otherwise fall on it. */
nd_status nd_ops_prepare(nd_device *device);
