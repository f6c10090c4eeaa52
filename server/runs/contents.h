/* What is in a checkpoint: how it is gathered from a request and from what the client holds, and
 * how it is put back. docs/operate/runs.md describes the format. Checkpoints of every
 * earlier format must keep opening. */
#pragma once

#include "server/engine/argument.h"
#include "server/engine/operand.h"
#include "server/snapshots/capture.h"

/* Refuses a checkpoint that a later numd has written. */
nd_status nd_checkpoint_check_format(const nd_capture *contents);

/* In the client's turn. Lists the tensors of a body and its metadata, which may be NULL, with what
 * the metadata's key "sources" names. The caller ends *out with nd_capture_drop, whatever the
 * outcome. */
nd_status nd_checkpoint_gather(nd_client *client, int64_t step, const nd_operands *tensors,
                               const cJSON *metadata, nd_capture **out);

/* In the client's turn. Copies tensors into the buffers that targets names under "tensors", and
 * gives their state to the optimizers under "optimizers". An optimizer is as it was after a
 * failure, unless there was no room for the new state beside the old: then it is gone. */
nd_status nd_checkpoint_restore(nd_client *client, const nd_capture *contents,
                                const cJSON *targets);

/* Tensors of a checkpoint, for an encoder whose source is the capture. Start it at {0}. */
typedef struct {
    nd_encoder_tensor *tensors;
    size_t count;
    nd_json aliases; /* which some of their names point into */
} nd_selection;

/* Selects those that keys lists. */
nd_status nd_checkpoint_select(const nd_capture *contents, const cJSON *keys, nd_selection *out);
/* Selects all, with their aliases; or unless part is NULL that part's, without its prefix. A part
 * that is only one rank's shard is refused unless accepts_shard is set. */
nd_status nd_checkpoint_select_part(const nd_capture *contents, const char *part,
                                    bool accepts_shard, nd_selection *out);
void nd_selection_free(nd_selection *selection);
