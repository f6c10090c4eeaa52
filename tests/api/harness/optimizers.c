#include "tests/api/harness/optimizers.h"

#include <string.h>

#include "tests/api/harness/calls.h"

const char *optimizer_path(const char *name)
{
    return text("/v1/optimizers/%s", name);
}

const char *const *optimizer_names(void)
{
    const api_reply listing = assert_status(GET("/v1/optimizers"), 200);
    const int count = cJSON_GetArraySize(json_at(listing, "optimizers"));
    const char **names = scratch((count + 1) * sizeof *names);
    for (int i = 0; i < count; i++)
        names[i] = string_at(listing, text("optimizers.%d.name", i));
    return names;
}

void optimize(api_tensor w, const char *settings)
{
    put_buffer("w", w);
    assert_status(DEFINE("{'params': ['w'], %s}", settings), 201);
}

api_reply assert_applied(api_reply reply, int step)
{
    assert_json(assert_status(reply, 200), "{'step': %d, 'applied': true}", step);
    return reply;
}

api_reply as_reply(const char *json_text)
{
    if (!json_text) give_up("the reply lacks its JSON text");
    return make_reply("text in a reply", "HTTP/1.1 200 OK\r\nContent-Type: " MEDIA_JSON "\r\n\r\n",
                      json_text, strlen(json_text));
}

/* "w" and "h" are large enough for 8-bit state, and end in a short block. */
static api_body model_of(uint64_t seed)
{
    return SAFETENSORS({"w", random_tensor(F32, "50,90", seed)},
                       {"h", random_tensor(BF16, "4099", seed + 1)},
                       {"b", random_tensor(F16, "7", seed + 2)});
}

void put_model(void)
{
    for (const api_named *each = read_safetensors(model_of(0)); each->name; each++)
        put_buffer(each->name, each->tensor);
}

api_body model_gradients(int step)
{
    return model_of(3 * (uint64_t)step);
}

void define_for_model(const char *settings)
{
    assert_status(DEFINE("{'params': ['w', 'h', 'b'], %s}", settings), 201);
}

void train(int first, int last)
{
    for (int step = first; step <= last; step++)
        assert_applied(POST(text(RUN_STEP "?step=%d", step), model_gradients(step)), step);
}

api_body exported(const char *name)
{
    const api_reply reply = GET(text("%s/state?return=params", optimizer_path(name)));
    return assert_media(assert_status(reply, 200), MEDIA_SAFETENSORS).body;
}

/* Or else the entry that ends the list. */
static const api_named *find(const api_named *tensors, const char *name)
{
    while (tensors->name && strcmp(tensors->name, name))
        tensors++;
    return tensors;
}

bool has_tensor(api_body file, const char *name)
{
    return cJSON_GetObjectItemCaseSensitive(safetensors_header(file), name) != NULL;
}

static api_tensor required(const api_named *tensors, const char *name)
{
    const api_named *found = find(tensors, name);
    if (!found->name) give_up("the file has no tensor %s", name);
    return found->tensor;
}

api_tensor tensor_in(api_body file, const char *name)
{
    return required(read_safetensors(file), name);
}

/* Parsed afresh, so the caller may change it. */
static cJSON *metadata_in(api_body file)
{
    return cJSON_GetObjectItem(safetensors_header(file), "__metadata__");
}

api_body with_tensor(api_body file, const char *name, const api_tensor *tensor)
{
    const size_t room = cJSON_GetArraySize(safetensors_header(file)) + 2;
    api_named *kept = scratch(room * sizeof *kept), *next = kept;
    for (const api_named *each = read_safetensors(file); each->name; each++)
        if (strcmp(each->name, name)) *next++ = *each;
    if (tensor) *next = (api_named){name, *tensor};
    return safetensors_with(kept, metadata_in(file));
}

api_body with_metadata(api_body file, const char *key, const char *value)
{
    cJSON *metadata = metadata_in(file);
    cJSON_DeleteItemFromObjectCaseSensitive(metadata, key);
    if (value) cJSON_AddStringToObject(metadata, key, json_body(value).data);
    return safetensors_with(read_safetensors(file), metadata);
}

void assert_same_tensors(api_body got, api_body wanted)
{
    const api_named *have = read_safetensors(got), *want = read_safetensors(wanted);
    for (const api_named *each = have; each->name; each++)
        if (!find(want, each->name)->name) give_up("the tensor %s is not wanted", each->name);
    for (const api_named *each = want; each->name; each++) {
        set_context(text("comparing %s", each->name));
        assert_same(required(have, each->name), each->tensor);
    }
}
