/* Items in order of a text key, as a red-black tree. An item has its node as its first member, so
 * adding one allocates nothing and cannot fail. The index owns nothing and takes no lock. */
#pragma once

#include <bsd/sys/tree.h>

typedef struct nd_index_node {
    const char *key;
    RB_ENTRY(nd_index_node) links;
} nd_index_node;

/* Start it at {0}. */
typedef RB_HEAD(nd_index, nd_index_node) nd_index;

/* No item may have that key yet. The key is borrowed until the item is removed. */
void nd_index_add(nd_index *index, nd_index_node *node, const char *key);
void nd_index_remove(nd_index *index, nd_index_node *node);

/* Each of these returns an item, or NULL if there is none. */
void *nd_index_find(const nd_index *index, const char *key);
/* The first item whose key is not before this one. "" gives the first of all. */
void *nd_index_from(const nd_index *index, const char *key);
void *nd_index_next(const nd_index_node *node);

/* Loops over the items in order. The body must not remove the current one. */
#define ND_EACH_INDEXED(type, item, index)                                                         \
    for (__typeof__(type) *(item) = nd_index_from(index, ""); (item);                              \
         (item) = nd_index_next(&(item)->node))
