/* The parts of a run as a request names them, which are ranges of buffers and optimizers, and the
 * keys that they have in a checkpoint. Gathering and restoring must agree on both. */
#pragma once

#include "server/optim/state_file.h"
#include "server/runs/contents.h"

/* Beside an optimizer's own metadata, how many tensors it has in the checkpoint. */
#define ND_COUNT_KEY "tensors"

enum { ND_MAX_PART_KEY = 1024 };

nd_status nd_part_check_key(const char *key);
/* valid lists the keys that the object may have, and ends with NULL. */
nd_status nd_part_check_object(const cJSON *node, const char *const *valid);

typedef nd_status nd_part_visitor(void *context, const cJSON *member);
/* Visits the members of the object under key, if there is one. */
nd_status nd_part_each(const cJSON *parent, const char *key, nd_part_visitor *visit, void *context);

nd_status nd_part_find_tensor(const nd_capture *contents, const char *key, const nd_captured **out);
/* Reads {"buffer", "offset", "dtype", "shape"}, as a range of that buffer. Unless spec is NULL, it
 * takes the place of the buffer's own. */
nd_status nd_part_find_range(nd_client *client, const cJSON *node, const nd_spec *spec,
                             nd_buffer **buffer, nd_tensor *out);

/* An optimizer as a part of a run. Its state is stored under keys that the caller gives its
 * parameters, so that the optimizer and its buffers may have other names in another process. */
typedef struct {
    const char *part;
    nd_optimizer *optimizer;
    const char **keys; /* owned; one for each parameter */
} nd_optimizer_part;

/* The caller frees out->keys, whatever the outcome. */
nd_status nd_part_find_optimizer(nd_client *client, const cJSON *node, nd_optimizer_part *out);

typedef struct {
    char text[2 * (size_t)ND_MAX_PART_KEY + sizeof(nd_array_form) + sizeof ND_OPTIMIZER_PREFIX];
} nd_part_key;

nd_part_key nd_part_array_key(const nd_optimizer_part *of, const nd_state *state,
                              const char *array);
nd_part_key nd_part_metadata_key(const char *part, const char *own);
