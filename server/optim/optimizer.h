/* A client's named optimizers. All of this runs in the client's turn.
 *
 * An optimizer is never edited. Redefining it or importing its state builds a new one beside it,
 * which takes its place only when nothing more can fail. */
#pragma once

#include "server/optim/definition.h"
#include "server/optim/round.h"
#include "server/optim/state.h"

typedef struct {
    nd_state state;
    nd_buffer *buffer; /* once its optimizer is attached */
    /* Its P.grad as last found, or NULL; good while the buffers' count of removals is this. */
    nd_buffer *grad;
    uint64_t grad_as_of;
} nd_parameter;

/* A group's state is named by this and its number. No buffer's name starts with a slash. */
#define ND_GROUP_PREFIX "/group"

typedef struct {
    nd_state state;
    char name[sizeof ND_GROUP_PREFIX + 20];
} nd_group;

/* The last step that was applied, kept so that a repeat of it gets the same reply. */
typedef struct {
    int64_t number;
    bool has_norm;
    double grad_norm;
} nd_step_record;

typedef struct nd_optimizer {
    nd_resource resource; /* first: the client's list holds its address */
    nd_id id; /* new when one is created, and kept when it is redefined or imported into */
    nd_definition definition;
    nd_parameter *parameters; /* one for each of the definition's members */
    nd_group *groups;         /* one for each of its groups if those keep state, or NULL */
    size_t state_count;       /* of both */
    nd_step_record last;
    nd_round *round; /* of the workers that wait for its next step, or NULL */
} nd_optimizer;

/* The parameters come first, and then the groups. */
static inline nd_state *nd_optimizer_state(const nd_optimizer *optimizer, size_t index)
{
    const size_t parameters = optimizer->definition.member_count;
    return index < parameters ? &optimizer->parameters[index].state
                              : &optimizer->groups[index - parameters].state;
}

/* Both give NULL if there is none. */
nd_state *nd_optimizer_state_named(const nd_optimizer *optimizer, const char *name);
nd_optimizer *nd_optimizer_peek(nd_client *client, const char *name);
nd_status nd_optimizer_find(nd_client *client, const char *name, nd_optimizer **out);

/* Creates it, or redefines it and keeps its state and its round. Takes over the definition. */
nd_status nd_optimizer_define(nd_client *client, const char *name, nd_definition *definition);
/* Redefines it with the groups that json lists, which may have more parameters than it has. */
nd_status nd_optimizer_set_groups(nd_client *client, const char *name, const cJSON *json);
/* The parameters stay, as ordinary buffers. */
void nd_optimizer_delete(nd_client *client, nd_optimizer *optimizer);

/* Appends its name, id, definition, step and size as a JSON object. */
void nd_optimizer_print(const nd_optimizer *optimizer, nd_text *out);

/* ---- The steps of building one, which importing shares ---- */

/* Takes over the definition. The caller ends *out with nd_optimizer_attach or nd_optimizer_free. */
nd_status nd_optimizer_draft(nd_client *client, const char *name, nd_definition *definition,
                             nd_optimizer **out);
/* Opens parameter index for a buffer of that spec, unless another optimizer has the buffer. Once
 * all are claimed, the groups are open too. */
nd_status nd_optimizer_claim(nd_optimizer *draft, nd_client *client, size_t index,
                             const nd_spec *spec);
/* Adds the arrays that each state lacks and its group's hyperparameters call for. A master is made
 * from the parameter's buffer. */
nd_status nd_optimizer_complete(nd_optimizer *draft, nd_scratch *scratch);
/* Every parameter's buffer must exist, and the stream be idle. */
void nd_optimizer_attach(nd_optimizer *draft, nd_client *client);
/* Accepts NULL. */
void nd_optimizer_free(nd_optimizer *optimizer);
