/* A client's optimizers, or its pruners, in order of name. Only its turn may use them, though
 * anyone may read the count. */
#pragma once

#include <stdatomic.h>

#include "server/core/names.h"

/* What the core needs to know of an optimizer or a pruner: enough to keep it, and to end it. */
typedef struct nd_resource {
    char name[ND_MAX_LABEL + 1];
    void (*destroy)(struct nd_resource *resource);
    double expires_at; /* of a pruner; INFINITY for never */
    struct nd_resource *next;
    /* The index's own. */
    struct nd_resource *left, *right;
    nd_id lot;
} nd_resource;

/* Start it at {0}. */
typedef struct {
    nd_resource *first, *root;
    atomic_size_t count;
} nd_resources;

/* NULL if there is none. */
nd_resource *nd_resource_peek(const nd_resources *list, const char *name);
/* Its name must be free. */
void nd_resource_link(nd_resources *list, nd_resource *resource);
void nd_resource_unlink(nd_resources *list, nd_resource *resource);
/* Destroys them all, and leaves the list empty. */
void nd_resources_clear(nd_resources *list);
