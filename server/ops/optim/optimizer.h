/* A client's named optimizers. All of this runs in the client's turn.
 *
 * An optimizer is never edited. Redefining it or importing its state builds a new one beside it,
 * which takes its place only when nothing more can fail. */
#pragma once

#include "server/ops/optim/parameter.h"

/* The last step that was applied, kept so that a repeat of it gets the same reply. */
typedef struct {
    int64_t number;
    bool has_norm;
    double grad_norm;
} nd_step_record;

typedef struct {
    nd_attachment attachment; /* first: the client's list holds its address */
    nd_id id; /* new when one is created, and kept when it is redefined or imported into */
    nd_definition definition;
    nd_parameter *parameters; /* one for each of the definition's members */
    nd_step_record last;
} nd_optimizer;

/* NULL if there is none. */
nd_optimizer *nd_optimizer_peek(nd_client *client, const char *name);
nd_status nd_optimizer_find(nd_client *client, const char *name, nd_optimizer **out);

/* Creates it, or redefines it and keeps its state. Takes over the definition. */
nd_status nd_optimizer_define(nd_client *client, const char *name, nd_definition *definition);
/* The parameters stay, as ordinary buffers. */
void nd_optimizer_delete(nd_client *client, nd_optimizer *optimizer);

/* Appends its name, id, definition, step and size as a JSON object. */
void nd_optimizer_print(const nd_optimizer *optimizer, nd_text *out);

/* ---- The steps of building one, which importing shares ---- */

/* Takes over the definition. conflict if it cannot replace an optimizer of that name. The caller
 * ends *out with nd_optimizer_attach or nd_optimizer_free. */
nd_status nd_optimizer_draft(nd_client *client, const char *name, nd_definition *definition,
                             nd_optimizer **out);
/* Opens parameter index for a buffer of that spec, unless another optimizer has the buffer. */
nd_status nd_optimizer_claim(nd_optimizer *draft, nd_client *client, size_t index,
                             const nd_spec *spec);
/* The arrays that the parameter's group needs. */
unsigned nd_optimizer_needs(const nd_optimizer *optimizer, size_t index);
/* Adds those of them that it lacks. */
nd_status nd_optimizer_complete(nd_optimizer *draft, size_t index, const nd_block *weights,
                                nd_scratch *scratch);
/* Every parameter's buffer must exist, and the stream be idle. */
void nd_optimizer_attach(nd_optimizer *draft, nd_client *client);
/* Accepts NULL. */
void nd_optimizer_free(nd_optimizer *optimizer);
