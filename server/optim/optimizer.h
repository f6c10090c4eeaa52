/* A client's named optimizers. All of this runs in the client's turn.
 *
 * An optimizer is never edited. Redefining it or importing its state builds a new one beside it,
 * which takes its place only when nothing more can fail. */
#pragma once

#include "server/optim/definition.h"
#include "server/optim/round.h"
#include "server/optim/state.h"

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
    nd_state *states; /* one for each of the definition's members, and then those of groups */
    nd_state *groups; /* one for each of its groups if those keep state, or NULL */
    size_t state_count;
    nd_step_record last;
    double stepped_at[3]; /* the times of its latest steps, newest first; or 0 */
    nd_round *round;      /* of the workers that wait for its next step, or NULL */
    bool binds;           /* its parameters' buffers, as it does once it is no longer a draft */
} nd_optimizer;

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

/* Its parameters go too, with the buffers P.grad that no other optimizer has. */
void nd_optimizer_delete_with_parameters(nd_client *client, nd_optimizer *optimizer);

/* The seconds from one step to the next, if those come as they have lately; or 0. */
double nd_optimizer_pace(const nd_optimizer *optimizer);
uint64_t nd_optimizer_state_bytes(const nd_optimizer *optimizer);
/* Appends its name, id, definition, step and size as a JSON object. */
void nd_optimizer_print(const nd_optimizer *optimizer, nd_text *out);

/* ---- Building one, which importing shares ---- */

/* Claims every parameter of a new optimizer, and completes it. Once that has succeeded, every
 * parameter's buffer must exist. */
typedef nd_status nd_builder(nd_optimizer *draft, nd_scratch *scratch, void *context);
/* Puts a new optimizer in place of any of that name, and takes over the definition. Without a
 * builder, it carries on the old one's state. */
nd_status nd_optimizer_replace(nd_client *client, const char *name, nd_definition *definition,
                               nd_builder *build, void *context);
/* Opens parameter index for a buffer of that spec, unless another optimizer has the buffer. Once
 * all are claimed, the groups are open too. */
nd_status nd_optimizer_claim(nd_optimizer *draft, nd_client *client, size_t index,
                             const nd_spec *spec);
/* Adds the arrays that each state lacks and its group's hyperparameters call for. */
nd_status nd_optimizer_complete(nd_optimizer *draft, nd_scratch *scratch);
