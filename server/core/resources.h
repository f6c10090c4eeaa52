/* What a client holds by name besides its buffers. The core keeps, expires and destroys resources
 * without knowing what is in them. Only the client's turn may use them, though anyone may read the
 * atomic fields. */
#pragma once

#include <stdatomic.h>

#include "server/core/index.h"
#include "server/core/names.h"

/* Each kind of resource has a namespace to itself. */
typedef enum { ND_OPTIMIZERS, ND_PRUNERS, ND_NAMESPACE_COUNT } nd_namespace;

typedef struct nd_resource nd_resource;

typedef struct {
    nd_namespace space;
    void (*destroy)(nd_resource *resource);
    bool saved; /* in the client's snapshot */
} nd_resource_kind;

/* It is the first member of an optimizer or a pruner. */
struct nd_resource {
    nd_index_node node;
    const nd_resource_kind *kind;
    char name[ND_MAX_LABEL + 1];
    double expires_at; /* 0 for never; once the resource is added, it may only be put off */
};

typedef struct {
    nd_index names[ND_NAMESPACE_COUNT];
    atomic_size_t counts[ND_NAMESPACE_COUNT], total;
    size_t saved;               /* how many are of a kind that is saved */
    uint64_t edits;             /* rises when a resource changes other than by a step */
    _Atomic double next_expiry; /* nothing expires sooner */
} nd_resources;

void nd_resources_open(nd_resources *resources);

/* Returns NULL if there is none. */
nd_resource *nd_resources_peek(const nd_resources *resources, nd_namespace space, const char *name);

/* Loops over one namespace in order of name. */
#define ND_EACH_RESOURCE(item, resources, space)                                                   \
    ND_EACH_INDEXED (nd_resource, item, &(resources)->names[space])

/* Takes over the resource, and destroys any of its kind that had its name. */
void nd_resources_add(nd_resources *resources, nd_resource *resource);
/* These three destroy what they remove. */
void nd_resources_remove(nd_resources *resources, nd_resource *resource);
void nd_resources_expire(nd_resources *resources, double now);
void nd_resources_clear(nd_resources *resources);
