/* If-Match and If-None-Match, as RFC 9110 defines them. A route's row says what they are about, and
 * a request that would change something is refused if its row says nothing. */
#pragma once

#include <microhttpd.h>

#include "common/text.h"
#include "server/core/client.h"

typedef enum {
    ND_ABOUT_NOTHING, /* a read is then about its reply, which has no entity tag */
    ND_ABOUT_BUFFER,
    ND_ABOUT_OPTIMIZER,
    ND_ABOUT_PRUNER,
    ND_ABOUT_JOB,
    ND_ABOUT_CLIENT,
    ND_ABOUT_STORED, /* each buffer that the request stores */
} nd_subject;

/* Start it at {0}, which always holds. */
typedef struct {
    nd_subject subject;
    bool reads;   /* the method is GET or HEAD */
    bool creates; /* the subject need not exist */
    /* The reply is a view of the subject, which can change while the entity tag does not. */
    bool is_view;
    nd_text match, none_match; /* all the lines of each header, as one well-formed list */
} nd_preconditions;

/* Adds the headers to self, whose other members are set. The caller frees it after a failure too.
 */
nd_status nd_preconditions_read(nd_preconditions *self, struct MHD_Connection *connection);
void nd_preconditions_free(nd_preconditions *self);

static inline bool nd_preconditions_given(const nd_preconditions *self)
{
    return self->match.length || self->none_match.length;
}

/* An optimizer's entity tag is its id, which no step or redefinition changes. */
nd_tag nd_optimizer_tag(const nd_id *id);

/* Refuses any precondition, for a request that turns out to have no subject. */
nd_status nd_preconditions_refuse(const nd_preconditions *self);

/* The caller needs the client's turn if the subject is a buffer, an optimizer or a pruner. A failed
 * If-Match is changed, and a failed If-None-Match is exists, which a read answers with 304. *tag,
 * unless that is NULL, then gets the subject's entity tag, or an empty text. */
nd_status nd_preconditions_check(const nd_preconditions *self, nd_client *client, const char *name,
                                 nd_tag *tag);
