/* An op is a row of a table. Reading a call, checking it and GET /v1/ops all follow from the row.
 * Its functions say what is particular to the op; memory and waits are the executor's. */
#pragma once

#include "server/engine/argument.h"
#include "server/engine/operand.h"

enum { ND_MAX_INPUTS = 10, ND_MAX_ARGUMENTS = 12, ND_MAX_OUTPUTS = 8, ND_MAX_NOTES = 2 };

/* The dtypes in which an op takes an input. Its plan may ask for another with nd_want. */
typedef enum {
    ND_ANY_DTYPE,
    ND_FLOATS,   /* f16 and bf16 stay as they are, and everything else becomes f32 */
    ND_ONLY_F32, /* everything becomes f32 */
    ND_INTEGERS, /* see nd_want_integers */
} nd_takes;

/* What a port's square matrices are, which tells when one triangle of them can stay off the wire.
 * An op that has such a port has the argument upper. If it can fail for single matrices, it has the
 * note Failed. */
typedef enum {
    ND_GENERAL,
    ND_SYMMETRIC_MATRICES,  /* as an input, it may also be zero above the diagonal */
    ND_TRIANGULAR_MATRICES, /* as an output, only if no matrix has failed */
} nd_structure;

/* An input or an output. Lists of them end with one that has no name. */
typedef struct {
    const char *name;
    const char *doc;
    nd_takes takes;
    bool adapts; /* an input that, as a bare list, takes its dtype from the others */
    /* An input that may be left out, or an output that only some arguments bring. */
    bool optional;
    /* An input that kernels read many times over. From a pinned cell, each reading crosses the bus,
     * so beside a large input it is first copied to the device. */
    bool reread;
    /* An output that the executor does not allocate, since enqueue may make it from an input. It
     * has memory all the same if it is to be written in a staging area. */
    bool in_place;
    nd_structure structure;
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

typedef struct nd_frame nd_frame;
typedef nd_status nd_op_function(nd_frame *frame);

typedef struct {
    const char *name;
    const char *doc;
    const nd_port *inputs;
    const nd_argument *arguments;
    const nd_port *outputs;
    /* Checks shapes and arguments, and plans the outputs. It has no data, and changes nothing but
     * the frame. Only an op of a resource has none; its enqueue then waits, and makes the outputs.
     */
    nd_op_function *plan;
    /* Queues the kernels, with inputs converted and outputs allocated. It waits only if the plan
     * said so. If the op has outputs it changes nothing else, so a save can go on beside it. */
    nd_op_function *enqueue;
    /* Optional. Runs only if the kernels raised an alarm, and gets a copy of the alarms. It may
     * wait and look closer, and then refuses the call or lets it stand. It may rewrite outputs only
     * if the plan said that the op waits. */
    nd_status (*finish)(nd_frame *frame, const void *alarms);
    /* Up to this order, the results for a matrix have the same bits in any batch, on every back
     * end. Clients may then send a batch in slices, each as a call of its own. */
    int64_t max_sliced_order;
} nd_op;

/* What an op's functions work with. The arrays are in the order of the row's lists. */
struct nd_frame {
    const nd_op *op;
    const char *subject; /* for an op of a resource, such as a pruner, that one's name */
    const nd_scalar *arguments;
    nd_device *device;
    nd_value inputs[ND_MAX_INPUTS];    /* the plan gets only their specs */
    nd_tensor outputs[ND_MAX_OUTPUTS]; /* uncleared, so every element must be written */
    bool planned[ND_MAX_OUTPUTS];
    /* Set by a plan whose op must look at data. Earlier calls have then been judged before it is
     * queued, it is judged before later ones, and it may add outputs that were not planned. */
    bool waits;
    /* Set by a plan whose op can take far longer than the size of its tensors suggests. */
    double multiply_adds;

    nd_stream *stream;
    nd_scratch *scratch;
    void *alarms; /* for an op with a finish: ND_ALARM_BYTES of zeros that kernels can set */
    nd_note *notes;
    nd_report *report;
    max_align_t state[32]; /* zeros at first, for the op to carry from one function to the next */
};

#define ND_STATE(type, frame)                                                                      \
    ((void)sizeof(char[sizeof(type) <= sizeof(frame)->state ? 1 : -1]), (type *)(frame)->state)

static inline bool nd_is_given(const nd_frame *frame, int input)
{
    return frame->inputs[input].given;
}

static inline const nd_shape *nd_input_shape(const nd_frame *frame, int input)
{
    return &frame->inputs[input].tensor.spec.shape;
}

static inline int64_t nd_input_count(const nd_frame *frame, int input)
{
    return nd_shape_count(nd_input_shape(frame, input));
}

static inline nd_dtype nd_input_dtype(const nd_frame *frame, int input)
{
    return frame->inputs[input].tensor.spec.dtype;
}

/* ---- For a plan ---- */

/* Has the input converted to dtype. Losing more than rounding then refuses the call. */
static inline void nd_want(nd_frame *frame, int input, nd_dtype dtype)
{
    frame->inputs[input].tensor.spec.dtype = dtype;
}

void nd_want_floats(nd_frame *frame, int input);
/* Refuses floats and bools. A bare list or an empty tensor has no telling dtype, and becomes i64.
 */
nd_status nd_want_integers(nd_frame *frame, int input);
/* Refuses a shape that is too large to count. */
nd_status nd_plan_output(nd_frame *frame, int output, nd_dtype dtype, const nd_shape *shape);
nd_status nd_plan_vector(nd_frame *frame, int output, nd_dtype dtype, int64_t length);

/* Refuses all but f32, f16 and bf16. name is the argument's. */
nd_status nd_check_float_dtype(const char *name, nd_dtype dtype);
/* For calls whose time the quota does not bound, because it grows far faster than their memory. */
#define ND_MOST_WORK 0x1p50
nd_status nd_check_work(const char *what, double multiply_adds);

/* ---- For an enqueue. Each pointer is NULL if there is no such tensor. ---- */

static inline void *nd_input_data(const nd_frame *frame, int input)
{
    return nd_tensor_data(&frame->inputs[input].tensor);
}

static inline void *nd_output_data(const nd_frame *frame, int output)
{
    return nd_tensor_data(&frame->outputs[output]);
}

/* Allocates the planned outputs that have no memory yet. An op needs it only for those it adds. */
nd_status nd_make_outputs(nd_frame *frame);
/* Makes an in_place output that starts as the input: the input itself if nobody else can see it. */
nd_status nd_output_from(nd_frame *frame, int output, int input);
/* Fills a small output from the host. The values may go as soon as this returns. */
nd_status nd_output_set(nd_frame *frame, int output, const void *values);
/* Device memory that lasts as long as the call. The first leaves it uncleared. */
nd_status nd_borrow(nd_frame *frame, uint64_t bytes, void **out);
nd_status nd_borrow_zeros(nd_frame *frame, uint64_t bytes, void **out);
/* Begins a check of the input's elements; see verdict.h. The arguments from why on are printf's. */
nd_status nd_check_input(nd_frame *frame, int input, nd_check *out, const char *why, ...)
    ND_PRINTF(4);
