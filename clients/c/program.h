/* A call that is a whole program: its JSON, with the call's items worked in. */
#pragma once

#include "clients/c/call.h"

/* Whether the program's own JSON stores anything. False for a call of an op. */
bool nd_program_stores(const numd_call *call);
/* The body of POST /v1/programs, and its format. The caller closes *out whatever the outcome. */
nd_status nd_program_encode(const numd_call *call, nd_encoder **out, nd_format *format);
/* Puts the outputs in the order of "return", which safetensors does not keep. */
void nd_program_sort_outputs(numd_call *call);
