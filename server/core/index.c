#include "server/core/index.h"

#include <string.h>

static int compare(const nd_index_node *a, const nd_index_node *b)
{
    return strcmp(a->key, b->key);
}

/* RB_GENERATE_STATIC needs __unused, which libbsd leaves undefined beside glibc. */
RB_GENERATE_INTERNAL(nd_index, nd_index_node, links, compare, __attribute__((unused)) static)

void nd_index_add(nd_index *index, nd_index_node *node, const char *key)
{
    node->key = key;
    RB_INSERT(nd_index, index, node);
}

void nd_index_remove(nd_index *index, nd_index_node *node)
{
    RB_REMOVE(nd_index, index, node);
}

void *nd_index_find(const nd_index *index, const char *key)
{
    return RB_FIND(nd_index, (nd_index *)index, &(nd_index_node){key});
}

void *nd_index_from(const nd_index *index, const char *key)
{
    return RB_NFIND(nd_index, (nd_index *)index, &(nd_index_node){key});
}

void *nd_index_next(const nd_index_node *node)
{
    return RB_NEXT(nd_index, NULL, (nd_index_node *)node);
}
