/* The index is a treap: a search tree by name in which each node has drawn a higher lot than those
 * below it, which keeps it shallow. Unlike tsearch it allocates nothing, so a commit cannot fail.
 */
#include "server/core/resources.h"

#include <string.h>

static void split(nd_resource *node, const char *name, nd_resource **before, nd_resource **after)
{
    if (!node) {
        *before = *after = NULL;
    } else if (strcmp(node->name, name) < 0) {
        *before = node;
        split(node->right, name, &node->right, after);
    } else {
        *after = node;
        split(node->left, name, before, &node->left);
    }
}

static nd_resource *join(nd_resource *before, nd_resource *after)
{
    if (!before || !after) return before ? before : after;
    if (strcmp(before->lot.text, after->lot.text) > 0) {
        before->right = join(before->right, after);
        return before;
    }
    after->left = join(before, after->left);
    return after;
}

/* The link in the list that leads, or would lead, to that name. */
static nd_resource **link_to(nd_resources *list, const char *name)
{
    nd_resource **link = &list->first;
    for (nd_resource *node = list->root; node;) {
        const bool before = strcmp(node->name, name) < 0;
        if (before) link = &node->next;
        node = before ? node->right : node->left;
    }
    return link;
}

nd_resource *nd_resource_peek(const nd_resources *list, const char *name)
{
    nd_resource *node = list->root;
    for (int order; node && (order = strcmp(node->name, name));)
        node = order < 0 ? node->right : node->left;
    return node;
}

void nd_resource_link(nd_resources *list, nd_resource *resource)
{
    nd_resource **link = link_to(list, resource->name), *before, *after;
    resource->next = *link;
    *link = resource;

    resource->left = resource->right = NULL;
    resource->lot = nd_id_new();
    split(list->root, resource->name, &before, &after);
    list->root = join(join(before, resource), after);
    list->count++;
}

void nd_resource_unlink(nd_resources *list, nd_resource *resource)
{
    *link_to(list, resource->name) = resource->next;

    nd_resource **branch = &list->root;
    while (*branch && *branch != resource)
        branch = strcmp((*branch)->name, resource->name) < 0 ? &(*branch)->right : &(*branch)->left;
    *branch = join(resource->left, resource->right);
    list->count--;
}

void nd_resources_clear(nd_resources *list)
{
    for (nd_resource *item = list->first, *next; item; item = next) {
        next = item->next;
        item->destroy(item);
    }
    list->first = list->root = NULL;
    list->count = 0;
}
