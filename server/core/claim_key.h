/* The names of runs and optimizers, as owners claim them. */
#pragma once

#include "server/core/resources.h"

/* Before an optimizer's name and a slash, the buffers that go with it. */
#define ND_OPTIMIZER_BUFFERS "torch/"
/* Before a run's label and a slash, the buffers that last only as long as the claim on it. */
#define ND_RUN_BUFFERS "runs/"

#define ND_ALONE (-1)
#define ND_MAX_MEMBER 999999

/* What can be claimed: a name as a whole, or one worker's or rank's part of it. */
typedef struct {
    enum { ND_OPTIMIZER_KEY, ND_RUN_KEY } kind;
    char name[ND_MAX_LABEL + 1];
    int member; /* or ND_ALONE, which overlaps every member */
} nd_key;

nd_key nd_optimizer_key(const char *name, int worker);
nd_key nd_run_key(const char *name, int rank);
bool nd_keys_overlap(const nd_key *a, const nd_key *b);

/* NAME, or NAME@MEMBER. */
typedef struct {
    char text[ND_MAX_LABEL + 16];
} nd_key_label;
nd_key_label nd_key_show(const nd_key *key);

/* Of the buffers that go with a key. */
typedef struct {
    char text[sizeof ND_OPTIMIZER_BUFFERS + sizeof(nd_key_label)];
} nd_buffer_prefix;
nd_buffer_prefix nd_key_prefix(const nd_key *key);
