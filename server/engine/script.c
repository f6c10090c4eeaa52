#include "server/engine/script.h"

#include <stdlib.h>
#include <string.h>

struct nd_symbol {
    nd_index_node node;
    const nd_operand *input; /* NULL for a call */
    nd_call *call;           /* for an input, the one that copies it, if any does yet */
};

static nd_status plan_copy(nd_frame *frame)
{
    return nd_plan_output(frame, 0, nd_input_dtype(frame, 0), nd_input_shape(frame, 0));
}

static nd_status enqueue_copy(nd_frame *frame)
{
    return nd_output_from(frame, 0, 0);
}

/* Only outputs can be returned or stored, so an input that is to be goes through this op. */
static const nd_op copy_op = {.inputs = (const nd_port[]){{"the input"}, {0}},
                              .arguments = (const nd_argument[]){{0}},
                              .outputs = (const nd_port[]){{"copy", .in_place = true}, {0}},
                              plan_copy,
                              enqueue_copy};

/* ---- Names ---- */

static nd_status define(nd_script *script, const char *name, const nd_operand *input, nd_call *call)
{
    if (!name[0] || strlen(name) > ND_MAX_BUFFER_NAME || !strcmp(name, "__metadata__"))
        return nd_fail(
            ND_BAD_ARGUMENT,
            "\"%.40s\" cannot name a value: a name has 1 to %d bytes, and is not __metadata__",
            name, ND_MAX_BUFFER_NAME);
    if (nd_index_find(&script->names, name))
        return nd_fail(ND_BAD_ARGUMENT, "\"%s\" already names an input or an earlier call", name);
    nd_symbol *symbol = &script->symbols[script->symbol_count++];
    *symbol = (nd_symbol){.input = input, call};
    nd_index_add(&script->names, &symbol->node, name);
    return nd_ok();
}

/* hint is for the likeliest slip, if nothing has that name. */
static nd_status find(const nd_script *script, const char *name, const char *hint, nd_symbol **out,
                      int *output)
{
    char stem[ND_MAX_BUFFER_NAME + 1] = "";
    const char *dot = strchr(name, '.');
    if (dot && (size_t)(dot - name) < sizeof stem) memcpy(stem, name, dot - name);
    nd_symbol *whole = nd_index_find(&script->names, name),
              *maker = nd_index_find(&script->names, stem);
    if (!dot || (maker && maker->input)) maker = NULL;
    *out = whole ? whole : maker;
    *output = 0;
    if (!*out)
        return nd_fail(ND_BAD_ARGUMENT, "no input or earlier call is named \"%.60s\"; %s", name,
                       hint);
    if (!maker) return nd_ok();

    /* The tensors of a file may have dots in their names. */
    const nd_status st = nd_call_find_output(maker->call, dot + 1, output);
    if (!whole) return st;
    *output = 0;
    return st.code ? nd_ok()
                   : nd_fail(ND_BAD_ARGUMENT, "\"%s\" names both an input and an output of a call",
                             name);
}

/* ---- Calls ---- */

nd_status nd_script_begin(nd_script *script, size_t calls, size_t results)
{
    const size_t inputs = script->inputs.count, room = calls + ND_MIN(inputs, results);
    ND_TRY(nd_charge_add(&script->program.work->charge,
                         room * sizeof(nd_call) + (inputs + results) * ND_KIB));
    script->program.calls = malloc(room * sizeof(nd_call));
    script->returned = calloc(results + 1, sizeof *script->returned);
    script->symbols = calloc(inputs + calls, sizeof *script->symbols);
    if (!script->program.calls || !script->returned || !script->symbols) return nd_no_host_memory();
    for (const nd_named_operand *input = script->inputs.items;
         input < script->inputs.items + inputs; input++)
        ND_TRY(define(script, input->name, &input->operand, NULL));
    return nd_ok();
}

nd_call *nd_script_add_call(nd_script *script, const nd_op *op)
{
    nd_call *call = &script->program.calls[script->program.count++];
    nd_call_open(call, op);
    return call;
}

static nd_status give_input(nd_call *call, int index, const nd_operand *input)
{
    nd_operand *operand = &call->inputs[index];
    if (input->buffer) return nd_operand_name_buffer(operand, input->buffer);
    *operand = *input;
    operand->untyped &= call->op->inputs[index].adapts;
    nd_block_hold(operand->tensor.block);
    return nd_ok();
}

nd_status nd_script_link(nd_script *script, int input, const char *name)
{
    nd_call *call = &script->program.calls[script->program.count - 1];
    nd_symbol *symbol;
    int output;
    ND_TRY(find(script, name, "supply that input, or write a buffer as {\"buffer\": NAME}", &symbol,
                &output));
    if (symbol->input) return give_input(call, input, symbol->input);
    call->sources[input] = (nd_source){symbol->call, output};
    return nd_ok();
}

nd_status nd_script_name_call(nd_script *script, const char *name)
{
    if (strchr(name, '.'))
        return nd_fail(ND_BAD_ARGUMENT, "as: \"%.60s\" has a dot, which is for picking an output",
                       name);
    return define(script, name, NULL, &script->program.calls[script->program.count - 1]);
}

/* ---- Results ---- */

static nd_status find_result(nd_script *script, const char *name, const char *hint, nd_source *out)
{
    nd_symbol *symbol;
    ND_TRY(find(script, name, hint, &symbol, &out->output));
    if (!symbol->call) {
        symbol->call = nd_script_add_call(script, &copy_op);
        ND_TRY(give_input(symbol->call, 0, symbol->input));
    }
    out->call = symbol->call;
    return nd_ok();
}

nd_status nd_script_return(nd_script *script, const char *name)
{
    nd_returned *value = &script->returned[script->returned_count];
    ND_TRY(find_result(script, name, "a call gets its name from \"as\"", &value->source));
    bool *returned = &value->source.call->returned[value->source.output];
    if (*returned) return nd_fail(ND_BAD_ARGUMENT, "the value \"%s\" is listed twice", name);
    *returned = true;
    value->name = strdup(name);
    script->returned_count++;
    return value->name ? nd_ok() : nd_no_host_memory();
}

nd_status nd_script_store(nd_script *script, const char *name, const char *buffer)
{
    nd_source source;
    ND_TRY(find_result(script, name, "store is written as {VALUE: BUFFER}", &source));
    return nd_call_store(source.call, source.call->op->outputs[source.output].name, buffer);
}

void nd_script_end(nd_script *script)
{
    nd_operands_free(&script->inputs);
    free(script->symbols);
    script->symbols = NULL;
}

void nd_script_close(nd_script *script)
{
    nd_script_end(script);
    nd_program_close(&script->program);
    free(script->program.calls);
    for (size_t i = 0; i < script->returned_count; i++)
        free(script->returned[i].name);
    free(script->returned);
}

void nd_script_locate(const nd_script *script, size_t call, nd_status *st)
{
    if (!st->code || call >= script->program.count || script->program.calls[call].op == &copy_op)
        return;
    nd_status_locate(st, "call %zu (%s)", call, script->program.calls[call].op->name);
    nd_status_add_detail(st, "call", (int64_t)call);
}
