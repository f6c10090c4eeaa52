/* Tensors in one safetensors file or in several, the shards, which are read or written a tensor at
 * a time, in any order. Messages do not name the file. */
#pragma once

#include <sys/stat.h>

#include "clients/c/draft.h"
#include "clients/c/spec.h"
#include "clients/cli/checkpoint/document.h"
#include "proto_json/safetensors.h"

typedef struct {
    char *name;
    nd_spec spec;
    size_t shard;
    uint64_t offset;      /* in its shard */
    const cJSON *foreign; /* its entry in the input's header, if spec only stands in for that */
} nd_stored;

typedef struct {
    FILE *file;
    uint64_t size;
    nd_safetensors_header header;
    cJSON *foreign; /* see foreign.h */
} nd_shard;

/* Start it at {0}, and end it with nd_checkpoint_close whatever has happened. */
typedef struct {
    nd_stored *tensors; /* in order of name, once it is open or sorted */
    size_t count;

    nd_shard *shards; /* of one that is read */
    size_t shard_count;

    nd_draft draft; /* the shard that is being written */
} nd_checkpoint;

/* Discards a draft that was not committed. */
void nd_checkpoint_close(nd_checkpoint *checkpoint);

/* A tensor's name as the first length bytes of another's, and an ending. */
typedef struct {
    const char *stem;
    size_t length;
    const char *ending;
} nd_key;

static inline nd_key nd_key_of(const char *stem, const char *ending)
{
    return (nd_key){stem, strlen(stem), ending};
}

/* NULL if there is none. */
const nd_stored *nd_checkpoint_find(const nd_checkpoint *checkpoint, nd_key key);
/* Of all its tensors. */
uint64_t nd_checkpoint_bytes(const nd_checkpoint *checkpoint);

/* ---- Reading ---- */

/* Adds a shard. Checks its header, and that the file is as long as that says. */
nd_status nd_checkpoint_open(const char *path, nd_checkpoint *out);
/* offset counts from the start of the tensor. */
nd_status nd_checkpoint_read(const nd_checkpoint *in, const nd_stored *tensor, uint64_t offset,
                             void *dst, size_t bytes);
/* The caller frees *out whatever the outcome. */
nd_status nd_checkpoint_load(const nd_checkpoint *in, const nd_stored *tensor, numd_tensor *out);

/* ---- Writing: declare every tensor and sort; then for each shard, begin, write and commit ---- */

/* The new tensor has the name of from with that ending, and lies in the shard of the same number.
 */
nd_status nd_checkpoint_declare(nd_checkpoint *out, const nd_stored *from, const char *ending,
                                nd_spec spec);
/* The checkpoint that holds from must outlive out. */
nd_status nd_checkpoint_declare_copy(nd_checkpoint *out, const nd_stored *from);
/* Fails if two tensors have one name. */
nd_status nd_checkpoint_sort(nd_checkpoint *checkpoint);
/* metadata is an object of strings, or NULL. */
nd_status nd_checkpoint_begin(nd_checkpoint *out, size_t shard, const char *path,
                              const cJSON *metadata);
/* offset counts from the start of the shard. */
nd_status nd_checkpoint_write(nd_checkpoint *out, uint64_t offset, const void *src, size_t bytes);
nd_status nd_checkpoint_commit(nd_checkpoint *out);
