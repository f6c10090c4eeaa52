/* A safetensors file that is read or written a tensor at a time, in any order.
 * Messages do not name the file. */
#pragma once

#include <sys/stat.h>

#include "clients/c/draft.h"
#include "clients/c/spec.h"
#include "proto_json/safetensors.h"

typedef struct {
    char *name;
    nd_spec spec;
    uint64_t offset; /* in the file */
} nd_stored;

/* Start it at {0}, and end it with nd_checkpoint_close whatever has happened. */
typedef struct {
    nd_stored *tensors; /* in order of name, once it is open or begun */
    size_t count;

    FILE *file; /* one that is read */
    struct stat identity;
    nd_safetensors_header header;

    nd_draft draft; /* one that is written */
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

/* ---- Reading ---- */

/* Checks the header, and that the file is as long as that says. */
nd_status nd_checkpoint_open(const char *path, nd_checkpoint *out);
/* offset counts from the start of the file. */
nd_status nd_checkpoint_read(const nd_checkpoint *in, uint64_t offset, void *dst, size_t bytes);
/* The caller frees *out whatever the outcome. */
nd_status nd_checkpoint_load(const nd_checkpoint *in, const nd_stored *tensor, numd_tensor *out);

/* ---- Writing: declare every tensor, begin, write each, commit ---- */

nd_status nd_checkpoint_declare(nd_checkpoint *out, nd_key key, nd_spec spec);
/* metadata is an object of strings, or NULL. */
nd_status nd_checkpoint_begin(nd_checkpoint *out, const char *path, const cJSON *metadata);
nd_status nd_checkpoint_write(nd_checkpoint *out, uint64_t offset, const void *src, size_t bytes);
nd_status nd_checkpoint_commit(nd_checkpoint *out);
