/* Makes one checkpoint from another, with one tensor in memory at a time. */
#pragma once

#include "clients/cli/checkpoint/kinds.h"
#include "clients/cli/checkpoint/layers.h"
#include "clients/cli/commands.h"

typedef enum {
    ND_COPIED,
    ND_CONVERTED,
    ND_ABSORBED, /* into another's conversion */
} nd_fate;

typedef struct nd_rewrite nd_rewrite;
typedef nd_status nd_rewrite_visitor(nd_rewrite *job, const nd_stored *tensor);

typedef struct {
    const char *done; /* "quantized" */
    /* Settles the fates, and declares what the converted tensors become. */
    nd_status (*plan)(nd_rewrite *job);
    /* Saves all that was declared for a converted tensor. */
    nd_rewrite_visitor *convert;
    /* Makes a config describe the output. */
    nd_status (*configure)(const nd_rewrite *job, cJSON *config);
    /* Prints a line if a tensor that was copied deserves one. May be NULL. */
    void (*explain)(const nd_rewrite *job, const nd_stored *tensor);
    void *context;
    const char *without_config; /* a warning for a file that has none, or NULL */
} nd_converter;

struct nd_rewrite {
    const nd_invocation *run;
    const nd_converter *converter;
    nd_checkpoint in, out;
    nd_fate *fates; /* one for each tensor of in */
    size_t shard;   /* the one that is being written */

    const cJSON *config; /* the model's, or NULL if none is at hand */
    const nd_kind *kind; /* NULL without a config, or if its kind is not known */
    nd_conv1d_sign sign; /* the strongest so far */
    bool conv1d;         /* whether layers with those names are Conv1D, once that is settled */
};

/* From the command's operand, a file or a folder, to its -o, which appears whole or not at all.
 * Prints what it did. */
nd_status nd_rewrite_run(const nd_invocation *run, const nd_converter *converter);

/* The steps of that, once the input is open. A shard of the output has what comes of the input's
 * shard of the same number. */
nd_status nd_rewrite_plan(nd_rewrite *job);
nd_status nd_rewrite_shard(nd_rewrite *job, size_t shard, const char *path);
void nd_rewrite_report(const nd_rewrite *job);
/* Says that a failure was one to write the output. */
nd_status nd_rewrite_writing(const nd_rewrite *job, nd_status st);

/* ---- For converters ---- */

/* Visits the input's tensors. A failure ends that, and gains the tensor's name. */
nd_status nd_rewrite_each(nd_rewrite *job, nd_rewrite_visitor *visit);

static inline nd_fate *nd_fate_of(const nd_rewrite *job, const nd_stored *tensor)
{
    return &job->fates[tensor - job->in.tensors];
}

/* A plan shows each weight, with the shape that it has if it is a Conv1D's, and then settles. */
void nd_rewrite_note_weight(nd_rewrite *job, const char *name, const nd_shape *shape);
nd_status nd_rewrite_settle_conv1d(nd_rewrite *job);
/* Whether the matrix of that name is transposed on its way. */
bool nd_rewrite_transposes(const nd_rewrite *job, const char *name);
/* Replaces the data, and leaves it alone on failure. */
nd_status nd_transpose(numd_tensor *matrix);

/* tensor has the bytes that were declared for key, in any shape. It may be NULL, which fails. */
nd_status nd_rewrite_save(nd_rewrite *job, nd_key key, const numd_tensor *tensor);
