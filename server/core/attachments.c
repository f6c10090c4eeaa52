/* The index is a treap: a search tree by name in which each node has drawn a higher lot than those
 * below it, which keeps it shallow. Unlike tsearch it allocates nothing, so a commit cannot fail.
 */
#include "server/core/attachments.h"

#include <string.h>

static void split(nd_attachment *node, const char *name, nd_attachment **before,
                  nd_attachment **after)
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

static nd_attachment *join(nd_attachment *before, nd_attachment *after)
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
static nd_attachment **link_to(nd_attachments *list, const char *name)
{
    nd_attachment **link = &list->first;
    for (nd_attachment *node = list->root; node;) {
        const bool before = strcmp(node->name, name) < 0;
        if (before) link = &node->next;
        node = before ? node->right : node->left;
    }
    return link;
}

nd_attachment *nd_attachment_peek(const nd_attachments *list, const char *name)
{
    nd_attachment *node = list->root;
    for (int order; node && (order = strcmp(node->name, name));)
        node = order < 0 ? node->right : node->left;
    return node;
}

void nd_attachment_link(nd_attachments *list, nd_attachment *attachment)
{
    nd_attachment **link = link_to(list, attachment->name), *before, *after;
    attachment->next = *link;
    *link = attachment;

    attachment->left = attachment->right = NULL;
    attachment->lot = nd_id_new();
    split(list->root, attachment->name, &before, &after);
    list->root = join(join(before, attachment), after);
    list->count++;
}

void nd_attachment_unlink(nd_attachments *list, nd_attachment *attachment)
{
    *link_to(list, attachment->name) = attachment->next;

    nd_attachment **branch = &list->root;
    while (*branch && *branch != attachment)
        branch =
            strcmp((*branch)->name, attachment->name) < 0 ? &(*branch)->right : &(*branch)->left;
    *branch = join(attachment->left, attachment->right);
    list->count--;
}

void nd_attachments_clear(nd_attachments *list)
{
    for (nd_attachment *item = list->first, *next; item; item = next) {
        next = item->next;
        item->destroy(item);
    }
    list->first = list->root = NULL;
    list->count = 0;
}
