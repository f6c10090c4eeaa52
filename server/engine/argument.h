/* A scalar argument as a table row. The row is all that reading, checking and describing it need.
 */
#pragma once

#include "common/shape.h"
#include "proto_json/json.h"
#include "server/core/account.h"

typedef enum {
    ND_ARGUMENT_BOOL,
    ND_ARGUMENT_INTEGER,
    ND_ARGUMENT_REAL,
    ND_ARGUMENT_REALS, /* a short list */
    ND_ARGUMENT_CHOICE,
    ND_ARGUMENT_DTYPE,
    ND_ARGUMENT_SHAPE,
} nd_argument_kind;

typedef struct {
    bool given;
    union {
        bool flag;
        int64_t integer;
        double real;
        int choice; /* an index into the row's choices */
        nd_dtype dtype;
        nd_shape shape; /* checked */
        struct {
            int count;
            double reals[3];
        } list;
    };
} nd_scalar;

/* What it means to leave an op's argument out. */
typedef enum {
    ND_FALLS_BACK,
    ND_INFERRED, /* the op works it out from the rest of the call, as its doc says */
    ND_REQUIRED,
} nd_absence;

/* Lists of rows end with one that has no name. */
typedef struct {
    const char *name;
    nd_argument_kind kind;
    nd_scalar fallback;
    double min, max;            /* for numbers; both are allowed */
    const char *const *choices; /* ends with NULL */
    const char *doc;
    nd_absence absence;
} nd_argument;

/* The index of the row of that name, or -1. */
int nd_argument_find(const nd_argument *arguments, const char *name);

/* Both mark *out as given, and fail if it was already. JSON's null leaves it as it is. */
nd_status nd_argument_from_text(const nd_argument *argument, const char *text, nd_scalar *out);
nd_status nd_argument_from_json(const nd_argument *argument, const cJSON *node, nd_scalar *out);

/* Appends a value, or the whole row with a default (NULL if it has none), as JSON. */
void nd_argument_print(const nd_argument *argument, const nd_scalar *value, nd_text *out);
void nd_argument_describe(const nd_argument *argument, const nd_scalar *fallback, nd_text *out);
/* Appends the JSON Schema of its value in a body, or in a query, where a list is a string. */
void nd_argument_schema(const nd_argument *argument, const nd_scalar *fallback, bool in_query,
                        nd_text *out);

/* For JSON that arrives inside something else, such as a query. The memory of *out is added to
 * charge; with NULL, the text must be short. */
nd_status nd_parse_json_text(const char *text, nd_charge *charge, nd_json *out);
