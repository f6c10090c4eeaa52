#include "server/engine/call.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/triangles.h"

#define STORE_PREFIX "store."

const nd_argument nd_ttl_argument = {"ttl", ND_ARGUMENT_REAL, .min = 0.001, .max = INFINITY,
                                     .doc = "seconds unused after which the buffer is deleted"};

void nd_call_open(nd_call *call, const nd_op *op)
{
    *call = (nd_call){.op = op};
    for (int i = 0; op->arguments[i].name; i++)
        call->arguments[i] = op->arguments[i].fallback;
}

static bool has_failures(const nd_call *call)
{
    for (size_t i = 0; i < ND_MAX_NOTES && call->notes[i].name; i++)
        if (!strcmp(call->notes[i].name, "Failed")) return call->notes[i].value > 0;
    return false;
}

nd_matrix_packing nd_call_packing(const nd_call *call, int output)
{
    const nd_structure structure = call->op->outputs[output].structure;
    if (structure == ND_GENERAL || !nd_worth_packing(&call->outputs[output].spec))
        return ND_UNPACKED;
    if (structure == ND_SYMMETRIC_MATRICES) return ND_PACKED_SYMMETRIC;
    if (has_failures(call)) return ND_UNPACKED;
    const bool upper = call->arguments[nd_argument_find(call->op->arguments, "upper")].flag;
    return upper ? ND_PACKED_UPPER : ND_PACKED_LOWER;
}

void nd_call_drop_inputs(nd_call *call)
{
    for (int i = 0; call->op->inputs[i].name; i++)
        nd_operand_free(&call->inputs[i]);
}

void nd_call_drop_output(nd_call *call, int index)
{
    nd_block_drop(call->outputs[index].block);
    call->outputs[index].block = NULL;
}

void nd_call_close(nd_call *call)
{
    nd_call_drop_inputs(call);
    nd_text_free(&call->report.json);
    for (int i = 0; call->op->outputs[i].name; i++) {
        nd_call_drop_output(call, i);
        free(call->store[i]);
    }
}

bool nd_call_has_input(const nd_call *call, int index)
{
    return nd_operand_is_given(&call->inputs[index]) || call->sources[index].call;
}

static int find_port(const nd_port *ports, const char *name)
{
    for (int i = 0; ports[i].name; i++)
        if (!strcmp(ports[i].name, name)) return i;
    return -1;
}

int nd_call_find_input(const nd_call *call, const char *name)
{
    return find_port(call->op->inputs, name);
}

static nd_nearest nearest_port(const nd_port *ports, const char *name)
{
    nd_nearest nearest = {.wanted = name};
    for (; ports->name; ports++)
        nd_nearest_offer(&nearest, ports->name);
    return nearest;
}

static nd_status refuse_key(const nd_call *call, const char *key)
{
    nd_nearest nearest = nearest_port(call->op->inputs, key);
    for (const nd_argument *argument = call->op->arguments; argument->name; argument++)
        nd_nearest_offer(&nearest, argument->name);
    nd_nearest_offer(&nearest, "store");
    nd_nearest_offer(&nearest, nd_ttl_argument.name);
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "key");
}

nd_status nd_call_vacant_input(const nd_call *call, const char *name, int *index)
{
    const nd_port *inputs = call->op->inputs;
    if (!name) {
        for (*index = 0; inputs[*index].name; ++*index)
            if (!nd_operand_is_given(&call->inputs[*index])) return nd_ok();
        return nd_fail(ND_BAD_REQUEST, "the body holds a tensor, but the query gives every input");
    }
    *index = find_port(inputs, name);
    if (*index < 0) {
        const nd_nearest nearest = nearest_port(inputs, name);
        return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "input");
    }
    if (nd_call_has_input(call, *index)) return nd_fail(ND_BAD_REQUEST, "%s is given twice", name);
    return nd_ok();
}

nd_status nd_call_find_output(const nd_call *call, const char *name, int *index)
{
    *index = find_port(call->op->outputs, name);
    if (*index >= 0) return nd_ok();
    const nd_nearest nearest = nearest_port(call->op->outputs, name);
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "output");
}

nd_status nd_call_store(nd_call *call, const char *output, const char *buffer)
{
    const int index = find_port(call->op->outputs, output);
    if (index < 0) {
        const nd_nearest nearest = nearest_port(call->op->outputs, output);
        return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, "output to store");
    }
    if (call->store[index]) return nd_fail(ND_BAD_REQUEST, "store.%s is given twice", output);
    ND_TRY(nd_check_buffer_name(buffer));
    call->store[index] = strdup(buffer);
    return call->store[index] ? nd_ok() : nd_no_host_memory();
}

static nd_status set_stores(nd_call *call, const cJSON *stores)
{
    if (cJSON_IsNull(stores)) return nd_ok();
    if (!call->op->outputs[0].name) return nd_fail(ND_BAD_REQUEST, "there are no outputs to store");
    bool well_formed = cJSON_IsObject(stores);
    for (const cJSON *store = stores->child; store && well_formed; store = store->next) {
        well_formed = cJSON_IsString(store);
        if (well_formed) ND_TRY(nd_call_store(call, store->string, store->valuestring));
    }
    if (well_formed) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "store must map outputs to buffer names, like {\"%s\": \"L\"}",
                   call->op->outputs[0].name);
}

nd_status nd_call_set_text(nd_call *call, const char *key, const char *value)
{
    int index = nd_argument_find(call->op->arguments, key);
    if (index >= 0)
        return nd_argument_from_text(&call->op->arguments[index], value, &call->arguments[index]);
    if (!strcmp(key, nd_ttl_argument.name))
        return nd_argument_from_text(&nd_ttl_argument, value, &call->ttl);
    if (!strncmp(key, STORE_PREFIX, strlen(STORE_PREFIX)))
        return nd_call_store(call, key + strlen(STORE_PREFIX), value);

    if (!strcmp(key, "store") && call->op->outputs[0].name)
        return nd_fail(ND_BAD_REQUEST, "in the query, store needs an output, like store.%s=NAME",
                       call->op->outputs[0].name);

    index = nd_call_find_input(call, key);
    if (index < 0) return refuse_key(call, key);
    if (value[0] != '@')
        return nd_fail(ND_BAD_ARGUMENT, "in the query an input names a buffer, like %s=@NAME", key);
    return nd_operand_name_buffer(&call->inputs[index], value + 1);
}

nd_status nd_call_set_json(nd_call *call, const cJSON *member)
{
    const char *key = member->string;
    const int index = nd_argument_find(call->op->arguments, key);
    if (index >= 0)
        return nd_argument_from_json(&call->op->arguments[index], member, &call->arguments[index]);
    if (!strcmp(key, nd_ttl_argument.name))
        return nd_argument_from_json(&nd_ttl_argument, member, &call->ttl);
    return strcmp(key, "store") ? refuse_key(call, key) : set_stores(call, member);
}

bool nd_call_stores(const nd_call *call)
{
    for (int i = 0; call->op->outputs[i].name; i++)
        if (call->store[i]) return true;
    return false;
}

nd_status nd_call_check(const nd_call *call)
{
    for (int i = 0; call->op->inputs[i].name; i++) {
        const char *name = call->op->inputs[i].name;
        if (!nd_call_has_input(call, i) && !call->op->inputs[i].optional)
            return nd_fail(ND_BAD_ARGUMENT,
                           "the input %s is missing; send it in the body, or name a buffer with "
                           "%s=@NAME in the query (under /v2, among the parameters)",
                           name, name);
    }
    for (int i = 0; call->op->arguments[i].name; i++) {
        const nd_argument *argument = &call->op->arguments[i];
        if (argument->absence == ND_REQUIRED && !call->arguments[i].given)
            return nd_fail(ND_BAD_ARGUMENT, "the argument %s is missing (%s)", argument->name,
                           argument->doc);
    }
    if (call->ttl.given && !nd_call_stores(call))
        return nd_fail(ND_BAD_ARGUMENT, "ttl is for stored outputs, and this call stores none");
    return nd_ok();
}
