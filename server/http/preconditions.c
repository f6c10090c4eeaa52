#include "server/http/preconditions.h"

#include <stdio.h>
#include <strings.h>

#include "server/http/headers.h"
#include "server/optim/optimizer.h"
#include "server/prune/pruner.h"

/* A job keeps its lists, and nobody is charged for them. */
#define LONGEST_LIST 4096

/* ---- Reading ---- */

static enum MHD_Result add_line(void *context, enum MHD_ValueKind kind, const char *name,
                                const char *value)
{
    (void)kind;
    nd_preconditions *self = context;
    nd_text *list = !strcasecmp(name, MHD_HTTP_HEADER_IF_MATCH)        ? &self->match
                    : !strcasecmp(name, MHD_HTTP_HEADER_IF_NONE_MATCH) ? &self->none_match
                                                                       : NULL;
    if (list) nd_text_print(list, "%s,", value ? value : "");
    return MHD_YES;
}

/* A tag that has lost its quotes would match nothing, and so If-None-Match would forbid nothing. */
static nd_status check_list(const char *header, const nd_text *list)
{
    ND_TRY(nd_text_status(list));
    if (list->length > LONGEST_LIST)
        return nd_fail(ND_BAD_REQUEST, "%s may have %d bytes", header, LONGEST_LIST);
    if (!list->length || nd_header_is_tag_list(list->data)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "%s must be *, or a list of ETags that are each in double quotes, not: %.*s",
                   header, (int)ND_MIN(list->length - 1, 100), list->data);
}

nd_status nd_preconditions_read(nd_preconditions *self, struct MHD_Connection *connection)
{
    MHD_get_connection_values(connection, MHD_HEADER_KIND, add_line, self);
    ND_TRY(check_list(MHD_HTTP_HEADER_IF_MATCH, &self->match));
    ND_TRY(check_list(MHD_HTTP_HEADER_IF_NONE_MATCH, &self->none_match));
    if (self->reads) return nd_ok();
    if (!self->match.length && MHD_lookup_connection_value(connection, MHD_HEADER_KIND,
                                                           MHD_HTTP_HEADER_IF_UNMODIFIED_SINCE))
        return nd_fail(ND_BAD_REQUEST, "numd keeps no dates to hold If-Unmodified-Since against; "
                                       "send an ETag in If-Match");
    return self->subject == ND_ABOUT_NOTHING ? nd_preconditions_refuse(self) : nd_ok();
}

void nd_preconditions_free(nd_preconditions *self)
{
    nd_text_free(&self->match);
    nd_text_free(&self->none_match);
}

nd_status nd_preconditions_refuse(const nd_preconditions *self)
{
    if (!nd_preconditions_given(self)) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "this request neither names nor stores anything that %s could be about",
                   self->match.length ? MHD_HTTP_HEADER_IF_MATCH : MHD_HTTP_HEADER_IF_NONE_MATCH);
}

/* ---- Checking ---- */

nd_tag nd_optimizer_tag(const nd_id *id)
{
    nd_tag tag;
    snprintf(tag.text, sizeof tag.text, "\"%s\"", id->text);
    return tag;
}

typedef struct {
    const char *noun;
    nd_tag tag;       /* empty if it has none */
    bool tag_follows; /* the tag changes whenever the contents do */
} resource;

/* Fails with not_found if the subject does not exist. A read that gets a 304 counts as a use of its
 * buffer. A write that is refused does not, or those who wait for a lease to expire would keep it
 * alive. */
static nd_status find(const nd_preconditions *self, nd_client *client, const char *name,
                      resource *out)
{
    nd_buffer *buffer;
    nd_optimizer *optimizer;
    switch (self->subject) {
    case ND_ABOUT_BUFFER:
    case ND_ABOUT_STORED:
        out->noun = "buffer";
        buffer = nd_buffers_peek(&client->buffers, name);
        if (!buffer || self->reads) ND_TRY(nd_buffers_use(&client->buffers, name, &buffer));
        out->tag = nd_buffer_tag(&client->buffers, buffer);
        out->tag_follows = !buffer->tensor.block->part;
        return nd_ok();
    case ND_ABOUT_OPTIMIZER:
        out->noun = "optimizer";
        ND_TRY(nd_optimizer_find(client, name, &optimizer));
        out->tag = nd_optimizer_tag(&optimizer->id);
        return nd_ok();
    case ND_ABOUT_PRUNER:
        out->noun = "pruner";
        return nd_pruner_find(client, name, &(nd_pruner *){NULL});
    /* These have no tag, and a request about one that is absent fails anyway. So the verdict on
     * one that exists is right at any moment, and needs no turn. */
    case ND_ABOUT_JOB: out->noun = "job"; return nd_ok();
    case ND_ABOUT_CLIENT: out->noun = "client"; return nd_ok();
    default: out->noun = "resource"; return nd_ok();
    }
}

static nd_status check_existing(const nd_preconditions *self, const resource *found,
                                const char *name)
{
    if (self->match.length && !nd_header_matches(self->match.data, found->tag.text))
        return nd_fail(ND_CHANGED, "the %s \"%.255s\" %s", found->noun, name,
                       !found->tag.text[0] ? "has no ETag, so If-Match can only be *"
                       : self->subject == ND_ABOUT_OPTIMIZER
                           ? "has been deleted and created anew since it had the id in If-Match"
                           : "has changed since it had the ETag in If-Match");

    /* A 304 says that the caller's copy is current, which only a tag that follows it can show. */
    const bool tag_counts = !self->reads || (found->tag_follows && !self->is_view);
    const char *forbidden = self->none_match.data;
    if (!forbidden || !nd_header_matches_weakly(forbidden, tag_counts ? found->tag.text : ""))
        return nd_ok();
    return nd_fail(ND_EXISTS, "If-None-Match forbids this request while the %s \"%.255s\" exists%s",
                   found->noun, name, nd_header_matches(forbidden, "") ? "" : " with that ETag");
}

nd_status nd_preconditions_check(const nd_preconditions *self, nd_client *client, const char *name,
                                 nd_tag *tag)
{
    if (!nd_preconditions_given(self)) return nd_ok();
    resource found = {0};
    const nd_status st = find(self, client, name, &found);
    if (tag) *tag = found.tag;
    if (!st.code) return check_existing(self, &found, name);
    if (!self->creates) return st;
    if (!self->match.length) return nd_ok();
    return nd_fail(ND_CHANGED, "there is no %s \"%.255s\", and If-Match asks for one", found.noun,
                   name);
}
