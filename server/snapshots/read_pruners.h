/* Restores a snapshot's pruners. Each is made as soon as its definition is read, since its own
 * memory is what its tensors are read into. All of this runs in the client's turn. */
#pragma once

#include "proto_json/decoder.h"
#include "proto_json/json.h"
#include "server/core/client.h"

/* Start it at {client}. */
typedef struct {
    nd_client *client;
    size_t awaited; /* tensors that the pruners have, and that have yet to be placed */
} nd_pruner_reader;

/* First for each key of the metadata that has a pruner's prefix, and then for each such tensor. The
 * pruner owns *out. */
nd_status nd_pruner_reader_define(nd_pruner_reader *reader, const cJSON *key);
nd_status nd_pruner_reader_place(nd_pruner_reader *reader, const nd_wire_tensor *tensor,
                                 nd_block **out);
/* Once the tensors are filled: refuses pruners that are incomplete or unsafe. */
nd_status nd_pruner_reader_finish(const nd_pruner_reader *reader);
