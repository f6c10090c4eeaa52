/* One call of an op, from the keys of a request to its results. */
#pragma once

#include "server/engine/op.h"

typedef struct nd_call nd_call;

/* One output of a call. */
typedef struct {
    nd_call *call;
    int output;
} nd_source;

struct nd_call {
    const nd_op *op;
    char subject[ND_MAX_LABEL + 1];
    nd_operand inputs[ND_MAX_INPUTS];
    nd_source sources[ND_MAX_INPUTS]; /* in place of an input: an earlier call of its program */
    nd_scalar arguments[ND_MAX_ARGUMENTS];
    char *store[ND_MAX_OUTPUTS]; /* for each output, the buffer it becomes, or NULL */
    nd_scalar ttl;               /* of those buffers */

    bool returned[ND_MAX_OUTPUTS]; /* the program's reply holds it, so it must exist */

    /* The results. The call holds the blocks; an optional output may have none. */
    nd_tensor outputs[ND_MAX_OUTPUTS];
    nd_note notes[ND_MAX_NOTES];
    nd_report report;
};

/* The ttl of anything that is stored. */
extern const nd_argument nd_ttl_argument;

void nd_call_open(nd_call *call, const nd_op *op);
void nd_call_close(nd_call *call);

bool nd_call_has_input(const nd_call *call, int index);
/* The input of that name, or -1. */
int nd_call_find_input(const nd_call *call, const char *name);
/* The output of that name. */
nd_status nd_call_find_output(const nd_call *call, const char *name, int *index);
/* An input that is still to be given: that of this name, or with NULL the first there is. */
nd_status nd_call_vacant_input(const nd_call *call, const char *name, int *index);

/* Has that output become that buffer. */
nd_status nd_call_store(nd_call *call, const char *output, const char *buffer);
/* A key of the query: an argument, input=@buffer, store.output or ttl. */
nd_status nd_call_set_text(nd_call *call, const char *key, const char *value);
/* A member of a JSON call that is not an input: an argument, store or ttl. */
nd_status nd_call_set_json(nd_call *call, const cJSON *member);
/* Once all is set. */
nd_status nd_call_check(const nd_call *call);

bool nd_call_stores(const nd_call *call);

/* Once the call has run: the packing that loses nothing of an output, if that is worth its while.
 */
nd_matrix_packing nd_call_packing(const nd_call *call, int output);

void nd_call_drop_inputs(nd_call *call);
/* A dropped output keeps its spec. */
void nd_call_drop_output(nd_call *call, int index);
