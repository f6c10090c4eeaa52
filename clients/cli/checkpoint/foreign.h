/* A foreign tensor has a dtype of safetensors that numd lacks. It is only ever copied, so between
 * the reading of one header and the writing of another it stands as integers of its width. */
#pragma once

#include "clients/cli/checkpoint/checkpoint.h"

/* Rewrites the JSON of a header, if it has foreign tensors. *originals gets their entries, by name,
 * and the caller deletes it whatever the outcome. */
nd_status nd_foreign_disguise(nd_text *json, cJSON **originals);
/* Gives the foreign ones among those tensors their own dtypes and shapes in a header, as it starts
 * a file. */
nd_status nd_foreign_restore(nd_text *header, nd_stored *const *tensors, size_t count);
