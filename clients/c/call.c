#include "clients/c/call.h"

#include <stdlib.h>

#include "clients/c/tensor.h"
#include "common/parse.h"

numd_status numd_call_new(numd_client *client, const char *op, numd_call **out)
{
    ND_REQUIRE(out);
    *out = NULL;
    ND_REQUIRE(client);
    ND_REQUIRE(op);
    numd_call *call = calloc(1, sizeof *call);
    if (call) call->op = strdup(op);
    if (!call || !call->op) {
        free(call);
        return nd_error_no_memory();
    }
    call->client = client;
    call->apart = ND_ITEM_STORE;
    *out = call;
    return NUMD_OK;
}

void numd_call_free(numd_call *call)
{
    if (!call) return;
    for (size_t i = 0; i < call->item_count; i++) {
        free(call->items[i].key);
        free(call->items[i].value);
    }
    nd_tensor_list_clear(&call->outputs);
    free(call->items);
    nd_json_free(&call->program);
    free(call->op);
    free(call);
}

static numd_status append_item(numd_call *call, nd_call_item_kind kind, const char *key,
                               const char *value, const numd_tensor *tensor)
{
    ND_REQUIRE(key);
    ND_REQUIRE(value);
    if (kind == ND_ITEM_TENSOR) ND_CLIENT_TRY(nd_tensor_check(tensor));
    for (size_t i = 0; i < call->item_count; i++) {
        const nd_call_item *other = &call->items[i];
        if ((other->kind == call->apart) == (kind == call->apart) && !strcmp(other->key, key))
            return nd_error_raise(NUMD_INVALID, "\"%.100s\" is given twice", key);
    }

    nd_call_item *items = realloc(call->items, (call->item_count + 1) * sizeof *items);
    if (!items) return nd_error_no_memory();
    call->items = items;
    nd_call_item *item = &items[call->item_count++];
    *item = (nd_call_item){.kind = kind, .key = strdup(key), .value = strdup(value)};
    if (tensor) item->tensor = *tensor;
    return item->key && item->value ? NUMD_OK : nd_error_no_memory();
}

static void add(numd_call *call, nd_call_item_kind kind, const char *key, const char *value,
                const numd_tensor *tensor)
{
    if (call && !call->fault.status && append_item(call, kind, key, value, tensor))
        call->fault = *nd_last_error();
}

void numd_call_tensor(numd_call *call, const char *key, const numd_tensor *tensor)
{
    add(call, ND_ITEM_TENSOR, key, "", tensor);
}

void numd_call_buffer(numd_call *call, const char *key, const char *name)
{
    add(call, ND_ITEM_BUFFER, key, name, NULL);
}

void numd_call_text(numd_call *call, const char *key, const char *value)
{
    add(call, ND_ITEM_ARGUMENT, key, value, NULL);
}

void nd_argument_print(double value, char out[ND_NUMBER_CAPACITY])
{
    const int64_t whole = value > -0x1p63 && value < 0x1p63 ? (int64_t)value : 0;
    /* An integer argument takes neither a fraction nor an exponent. */
    if ((double)whole == value)
        nd_number_print(ND_I64, &whole, 0, out);
    else
        nd_number_print(ND_F64, &value, 0, out);
}

void nd_argument_print_json(nd_text *out, const char *value)
{
    nd_text copy = {0};
    nd_json json = {0};
    nd_text_print(&copy, "%s", value);
    out->failed |= copy.failed;
    const nd_code verdict = nd_json_parse(&copy, ND_DEFAULT_WIRE_LIMITS, &json).code;
    out->failed |= verdict == ND_OUT_OF_MEMORY;
    nd_json_free(&json);

    double real;
    char number[ND_NUMBER_CAPACITY];
    if (!verdict) {
        nd_text_print(out, "%s", value);
    } else if (!nd_parse_real(value, &real).code) {
        nd_argument_print(real, number);
        nd_text_print(out, "%s", number);
    } else {
        nd_text_quote(out, value);
    }
}

void numd_call_number(numd_call *call, const char *key, double value)
{
    char text[ND_NUMBER_CAPACITY];
    nd_argument_print(value, text);
    numd_call_text(call, key, text);
}

void numd_call_store(numd_call *call, const char *output, const char *name)
{
    add(call, ND_ITEM_STORE, output, name, NULL);
}

const nd_call_item *nd_call_find(const numd_call *call, nd_call_item_kind kind, const char *key)
{
    for (size_t i = 0; i < call->item_count; i++)
        if (call->items[i].kind == kind && !strcmp(call->items[i].key, key)) return &call->items[i];
    return NULL;
}

size_t nd_call_count(const numd_call *call, nd_call_item_kind kind)
{
    size_t count = 0;
    for (size_t i = 0; i < call->item_count; i++)
        count += call->items[i].kind == kind;
    return count;
}

nd_status nd_call_encode_tensors(const numd_call *call, const char *const *metadata,
                                 nd_encoder **out)
{
    nd_encoder_tensor *tensors = calloc(call->item_count + 1, sizeof *tensors);
    if (!tensors) return nd_no_host_memory();
    size_t count = 0;
    for (size_t i = 0; i < call->item_count; i++) {
        const nd_call_item *item = &call->items[i];
        if (!nd_call_item_is_in_body(item)) continue;
        tensors[count] = nd_memory_tensor(item->key, &item->tensor);
        tensors[count++].packing = item->packing;
    }
    nd_status st = count ? nd_encoder_open(nd_memory_source(), out) : nd_ok();
    if (*out) {
        nd_encoder_add_safetensors(*out, tensors, count, metadata);
        st = nd_encoder_status(*out);
    }
    free(tensors);
    return st;
}

const char *numd_call_output_name(const numd_call *call, size_t index)
{
    return call && index < call->outputs.count ? call->outputs.items[index].name : NULL;
}

const numd_tensor *numd_call_output(const numd_call *call, const char *name)
{
    const nd_named_tensor *output = call && name ? nd_tensor_list_find(&call->outputs, name) : NULL;
    return output ? &output->tensor : NULL;
}

numd_status numd_call_take(numd_call *call, const char *name, numd_tensor *out)
{
    ND_REQUIRE(out);
    *out = (numd_tensor){0};
    ND_REQUIRE(call);
    ND_REQUIRE(name);
    nd_named_tensor *output = nd_tensor_list_find(&call->outputs, name);
    if (!output) return nd_error_raise(NUMD_INVALID, "the call has no output \"%.100s\"", name);
    *out = nd_tensor_list_remove(&call->outputs, output);
    return NUMD_OK;
}
