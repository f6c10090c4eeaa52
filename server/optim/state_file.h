/* An optimizer's state as named tensors and metadata: the contents of a state file, whose format
 * docs/guide/optimizers.md describes. Files of every earlier format must keep opening.
 * All of this runs in the client's turn. */
#pragma once

#include "server/engine/operand.h"
#include "server/optim/optimizer.h"

/* For the name of any of its tensors. */
#define ND_STATE_NAME_CAPACITY (ND_MAX_BUFFER_NAME + 1 + sizeof(nd_array_form))

/* After a state's name and a colon, its count of steps. */
#define ND_STEP_ARRAY "step"

/* Start it at {0}, and end it with nd_state_file_free. It holds the state as it was at export. */
typedef struct {
    nd_operands tensors;
    const char *metadata[2 * 5 + 1]; /* key, value, ..., NULL */
    nd_text definition;
    char step[24], block_size[24], grad_norm[32];
} nd_state_file;

/* Takes no memory from the client's quota. */
nd_status nd_state_file_export(nd_client *client, const nd_optimizer *optimizer,
                               bool with_parameters, nd_state_file *out);
void nd_state_file_free(nd_state_file *file);

/* Makes the block that one of a file's tensors is read into, and that an import then keeps. */
nd_status nd_state_file_place(nd_heap *heap, const nd_spec *spec, nd_placement placement,
                              nd_block **out);

/* Whether the file's own definition keeps its arrays in host memory. */
nd_status nd_state_file_is_paged(nd_client *client, const cJSON *metadata, bool *out);

/* Replaces the optimizer's state and hyperparameters, or creates it, and restores the parameters
 * that the file holds: all or nothing. Unless paged is given, an optimizer keeps its own setting
 * and a new one takes the file's. metadata may be NULL. */
nd_status nd_state_file_import(nd_client *client, const char *name, const cJSON *metadata,
                               const nd_operands *tensors, nd_scalar paged);
