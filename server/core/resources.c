#include "server/core/resources.h"

#include <math.h>

void nd_resources_open(nd_resources *resources)
{
    *resources = (nd_resources){.next_expiry = INFINITY};
}

nd_resource *nd_resources_peek(const nd_resources *resources, nd_namespace space, const char *name)
{
    return nd_index_find(&resources->names[space], name);
}

static double expiry_of(const nd_resource *resource)
{
    return resource->expires_at > 0 ? resource->expires_at : INFINITY;
}

void nd_resources_add(nd_resources *resources, nd_resource *resource)
{
    const nd_resource_kind *kind = resource->kind;
    nd_resource *old = nd_resources_peek(resources, kind->space, resource->name);
    if (old) nd_resources_remove(resources, old);
    nd_index_add(&resources->names[kind->space], &resource->node, resource->name);
    resources->counts[kind->space]++;
    resources->total++;
    resources->saved += kind->saved;
    resources->edits++;
    resources->next_expiry = fmin(resources->next_expiry, expiry_of(resource));
}

void nd_resources_remove(nd_resources *resources, nd_resource *resource)
{
    const nd_resource_kind *kind = resource->kind;
    nd_index_remove(&resources->names[kind->space], &resource->node);
    resources->counts[kind->space]--;
    resources->total--;
    resources->saved -= kind->saved;
    resources->edits++;
    kind->destroy(resource);
}

void nd_resources_expire(nd_resources *resources, double now)
{
    double soonest = INFINITY;
    for (nd_namespace space = 0; space < ND_NAMESPACE_COUNT; space++) {
        for (nd_resource *item = nd_index_from(&resources->names[space], ""), *next; item;
             item = next) {
            next = nd_index_next(&item->node);
            if (expiry_of(item) <= now)
                nd_resources_remove(resources, item);
            else
                soonest = fmin(soonest, expiry_of(item));
        }
    }
    resources->next_expiry = soonest;
}

void nd_resources_clear(nd_resources *resources)
{
    nd_resources_expire(resources, INFINITY);
}
