/* A tensor as a request gave it, and the same tensor once it is ready to compute on. */
#pragma once

#include "proto_json/format.h"
#include "server/engine/verdict.h"

/* Either a buffer's name or a tensor that it brought, and it owns whichever it is. {0} is "not
 * given". */
typedef struct {
    char *buffer;
    nd_tensor tensor;
    bool is_view; /* of the buffer; tensor then has the spec and the offset, but no block */
    bool column_major;
    nd_matrix_packing packing; /* in which a reply is to send it */
    bool untyped;              /* a bare list, read as f64 until its place says what it should be */
    bool convert;              /* to dtype, once resolved */
    nd_dtype dtype;
} nd_operand;

bool nd_operand_is_given(const nd_operand *operand);
/* Copies name, once it has been checked. */
nd_status nd_operand_name_buffer(nd_operand *operand, const char *name);
void nd_operand_free(nd_operand *operand);

typedef struct {
    char *name;
    nd_operand operand;
} nd_named_operand;

/* A list that owns its names and operands. Start it at {0}. */
typedef struct {
    nd_named_operand *items;
    size_t count, capacity;
} nd_operands;

/* Adds one that is not given yet, and good until the next is added. Copies name, or NULL. */
nd_status nd_operands_add(nd_operands *list, const char *name, nd_operand **out);
/* Adds a tensor, and holds it. */
nd_status nd_operands_hold(nd_operands *list, const char *name, const nd_tensor *tensor);
/* Does the same for a tensor of which a reply is to send one triangle. */
nd_status nd_operands_hold_packed(nd_operands *list, const char *name, const nd_tensor *tensor,
                                  nd_matrix_packing packing);
/* Leaves it at {0}. */
void nd_operands_free(nd_operands *list);

/* Row-major, and borrowed for the rest of the task. */
typedef struct {
    nd_tensor tensor;
    bool given, untyped;
    bool disposable; /* nobody else can see it, so it may be overwritten or kept */
    /* Those of the buffer that it came from. NULL if there is none, or if that is mappable, since
     * a write through a mapping makes no new version. */
    uint32_t *proofs;
    uint32_t proving; /* they gain these bits if the call raises no alarm */
} nd_value;

/* In the client's turn, because that decides what a name means. The first queues nothing, and
 * gives only the spec that the value will have. */
nd_status nd_operand_describe(const nd_operand *operand, nd_client *client, nd_value *out);
nd_status nd_operand_resolve(const nd_operand *operand, nd_scratch *scratch, nd_value *out);

/* Replaces value with one of that dtype. Losing more than rounding fails a check, whose
 * refusal begins with name unless that is NULL. */
nd_status nd_value_convert(nd_value *value, const char *name, nd_dtype dtype, nd_scratch *scratch);

/* Whether value's block can serve as an output placed as the scratch places them. */
bool nd_value_is_reusable(const nd_value *value, const nd_scratch *scratch);
/* Replaces value with a copy, unless it is reusable already. */
nd_status nd_value_own(nd_value *value, nd_scratch *scratch);
