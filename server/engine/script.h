/* Puts a program together from the names that its request uses: those of its inputs, and those that
 * its calls give their outputs. "l" is the first output of the call named l, and "l.info" another.
 */
#pragma once

#include "server/core/index.h"
#include "server/engine/executor.h"

enum { ND_MAX_CALLS = 1024 };

typedef struct nd_symbol nd_symbol;

/* A value that the reply holds. */
typedef struct {
    char *name; /* owned */
    nd_source source;
} nd_returned;

/* Start it at {0}, with the program's client and work set. */
typedef struct {
    nd_program program;
    nd_returned *returned;
    size_t returned_count;

    /* Until nd_script_end. */
    nd_operands inputs; /* the caller adds these first; a bare list is untyped */
    nd_symbol *symbols;
    nd_index names;
    size_t symbol_count;
} nd_script;

/* Makes room for so many calls, and for so many values that are returned or stored. */
nd_status nd_script_begin(nd_script *script, size_t calls, size_t results);
/* Adds a call, which the caller fills in. */
nd_call *nd_script_add_call(nd_script *script, const nd_op *op);
/* Has the last call take the value of that name as an input. */
nd_status nd_script_link(nd_script *script, int input, const char *name);
/* Names the last call. Borrows name until nd_script_end. */
nd_status nd_script_name_call(nd_script *script, const char *name);
nd_status nd_script_return(nd_script *script, const char *name);
nd_status nd_script_store(nd_script *script, const char *name, const char *buffer);
/* Lets go of the names and of the inputs that no call takes. Harmless a second time. */
void nd_script_end(nd_script *script);
void nd_script_close(nd_script *script);

/* Says in a failure which call it is about, unless that is one of the script's own. */
void nd_script_locate(const nd_script *script, size_t call, nd_status *st);
