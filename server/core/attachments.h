/* A client's optimizers, or its pruners, in order of name. Only its turn may use them, though
 * anyone may read the count. */
#pragma once

#include <stdatomic.h>

#include "server/core/names.h"

/* What the core needs to know of an optimizer or a pruner: enough to keep it, and to end it. */
typedef struct nd_attachment {
    char name[ND_MAX_LABEL + 1];
    void (*destroy)(struct nd_attachment *attachment);
    double expires_at; /* of a pruner; INFINITY for never */
    struct nd_attachment *next;
    /* The index's own. */
    struct nd_attachment *left, *right;
    nd_id lot;
} nd_attachment;

/* Start it at {0}. */
typedef struct {
    nd_attachment *first, *root;
    atomic_size_t count;
} nd_attachments;

/* NULL if there is none. */
nd_attachment *nd_attachment_peek(const nd_attachments *list, const char *name);
/* Its name must be free. */
void nd_attachment_link(nd_attachments *list, nd_attachment *attachment);
void nd_attachment_unlink(nd_attachments *list, nd_attachment *attachment);
/* Destroys them all, and leaves the list empty. */
void nd_attachments_clear(nd_attachments *list);
