/* The daemon judges what a program says. This only adds inputs, stores and a ttl to it. */
#include "clients/c/program.h"

#include "proto_json/json_print.h"

static const cJSON *part_of(const numd_call *call, const char *key)
{
    return cJSON_GetObjectItemCaseSensitive(call->program.root, key);
}

static numd_status parse_program(numd_call *call, const char *json)
{
    nd_text text = {0};
    nd_text_append(&text, json, strlen(json));
    ND_CLIENT_TRY(
        nd_error_adopt(nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &call->program), NUMD_INVALID));
    if (!cJSON_IsObject(call->program.root))
        return nd_error_raise(NUMD_INVALID, "a program is a JSON object with \"calls\", not %s",
                              nd_json_kind(call->program.root));

    static const char *const extended[] = {"inputs", "store"};
    for (size_t i = 0; i < ND_COUNT(extended); i++) {
        const cJSON *part = part_of(call, extended[i]);
        if (part && !cJSON_IsNull(part) && !cJSON_IsObject(part))
            return nd_error_raise(NUMD_INVALID, "a program's \"%s\" is an object, not %s",
                                  extended[i], nd_json_kind(part));
    }
    return NUMD_OK;
}

numd_status numd_program_new(numd_client *client, const char *json, numd_call **out)
{
    ND_REQUIRE(out);
    *out = NULL;
    ND_REQUIRE(json);
    numd_call *call;
    ND_CLIENT_TRY(numd_call_new(client, "program", &call));
    const numd_status status = parse_program(call, json);
    if (status)
        numd_call_free(call);
    else
        *out = call;
    return status;
}

bool nd_program_stores(const numd_call *call)
{
    return cJSON_GetArraySize(part_of(call, "store")) > 0;
}

/* ---- The JSON that is sent ---- */

/* The key of the program's part that an item belongs to. */
static const char *part_for(const nd_call_item *item)
{
    if (item->kind == ND_ITEM_STORE) return "store";
    return item->kind == ND_ITEM_ARGUMENT && !strcmp(item->key, "ttl") ? "ttl" : "inputs";
}

/* The first item of that part that has that key, or any key for NULL; NULL if there is none. */
static const nd_call_item *find_item(const numd_call *call, const char *part, const char *key)
{
    for (size_t i = 0; i < call->item_count; i++) {
        const nd_call_item *item = &call->items[i];
        if (!strcmp(part_for(item), part) && (!key || !strcmp(item->key, key))) return item;
    }
    return NULL;
}

static void print_item(nd_text *out, const nd_call_item *item)
{
    if (nd_call_item_is_in_body(item)) return;
    nd_json_begin_value(out, item->key);
    if (item->kind == ND_ITEM_ARGUMENT) {
        nd_argument_print_json(out, item->value);
    } else if (item->kind == ND_ITEM_STORE) {
        nd_text_quote(out, item->value);
    } else {
        nd_text_print(out, "{\"buffer\":");
        nd_text_quote(out, item->kind == ND_ITEM_BUFFER ? item->value : item->staged.name);
        nd_text_print(out, "}");
    }
}

/* Prints "inputs" or "store" if the call has items for it. They replace members of their names. */
static void print_extended(nd_text *out, const numd_call *call, const char *part)
{
    if (!find_item(call, part, NULL)) return;
    const cJSON *own = part_of(call, part);
    nd_json_begin_value(out, part);
    nd_text_print(out, "{");
    for (const cJSON *member = own ? own->child : NULL; member; member = member->next)
        if (!find_item(call, part, member->string)) nd_json_print(out, member);
    for (size_t i = 0; i < call->item_count; i++)
        if (!strcmp(part_for(&call->items[i]), part)) print_item(out, &call->items[i]);
    nd_text_print(out, "}");
}

static void print_program(nd_text *out, const numd_call *call)
{
    nd_text_print(out, "{");
    for (const cJSON *part = call->program.root->child; part; part = part->next)
        if (!find_item(call, part->string, NULL)) nd_json_print(out, part);
    print_extended(out, call, "inputs");
    print_extended(out, call, "store");
    const nd_call_item *ttl = find_item(call, "ttl", NULL);
    if (ttl) print_item(out, ttl);
    nd_text_print(out, "}");
}

nd_status nd_program_encode(const numd_call *call, nd_encoder **out, nd_format *format)
{
    nd_text json = {0};
    print_program(&json, call);
    const char *const metadata[] = {"numd", json.data, NULL};
    nd_status st = nd_text_status(&json);
    if (!st.code) st = nd_call_encode_tensors(call, metadata, out);
    *format = *out ? ND_FORMAT_SAFETENSORS : ND_FORMAT_JSON;
    if (!st.code && !*out && !(st = nd_encoder_open(nd_memory_source(), out)).code) {
        nd_encoder_print(*out, "%s", json.data);
        st = nd_encoder_status(*out);
    }
    nd_text_free(&json);
    return st;
}

void nd_program_sort_outputs(numd_call *call)
{
    const cJSON *names = part_of(call, "return");
    nd_tensor_list *outputs = &call->outputs;
    size_t placed = 0;
    for (const cJSON *name = names ? names->child : NULL; name; name = name->next) {
        nd_named_tensor *output =
            cJSON_IsString(name) ? nd_tensor_list_find(outputs, name->valuestring) : NULL;
        if (!output || output < outputs->items + placed) continue;
        const nd_named_tensor displaced = outputs->items[placed];
        outputs->items[placed++] = *output;
        *output = displaced;
    }
}
