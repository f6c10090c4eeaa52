#include "tests/api/harness/reply.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *code;
    int status;
} errors[] = {
    {"bad_request", 400},
    {"bad_argument", 400},
    {"quota_exceeded", 403},
    {"not_found", 404},
    {"method_not_allowed", 405},
    {"not_acceptable", 406},
    {"conflict", 409},
    {"in_use", 409},
    {"step_mismatch", 409},
    {"workers_missing", 409},
    {"restarted", 409},
    {"exists", 412},
    {"changed", 412},
    {"too_large", 413},
    {"bad_range", 416},
    {"not_positive_definite", 422},
    {"non_finite_gradient", 422},
    {"busy", 429},
    {"unavailable", 503},
    {"out_of_memory", 507},
};

#define reject(reply, ...) (set_context((reply).story), give_up(__VA_ARGS__))

static const char *find_header(const char *head, const char *name)
{
    const char *line = strcasestr(head, text("\r\n%s:", name));
    if (!line) return NULL;
    const char *value = strchr(line, ':') + 1;
    value += strspn(value, " ");
    return scratch_copy(value, strcspn(value, "\r"));
}

api_reply make_reply(const char *request, const char *head, const char *data, size_t length)
{
    const char *declared = find_header(head, "Content-Type");
    const char *type = declared ? scratch_copy(declared, strcspn(declared, ";")) : "";
    const int status = *head ? (int)strtol(head + strlen("HTTP/1.1"), NULL, 10) : 0;
    const char *shown = strcmp(type, MEDIA_JSON) ? text("%zu bytes of %s", length, type) : data;
    const char *story = text("%.400s\n  which got %d %.500s", request, status, shown);
    set_context(story);
    return (api_reply){status, head, {type, data, length}, story};
}

bool has_header(api_reply reply, const char *name)
{
    return find_header(reply.head, name) != NULL;
}

const char *header(api_reply reply, const char *name)
{
    const char *value = find_header(reply.head, name);
    if (!value) reject(reply, "the reply has no %s", name);
    return value;
}

static const cJSON *find_json(api_reply reply, const char *path)
{
    const cJSON *item = parse_json(assert_media(reply, MEDIA_JSON).body);
    char *rest = NULL;
    for (char *key = strtok_r(text("%s", path), ".", &rest); key; key = strtok_r(NULL, ".", &rest))
        item = isdigit((unsigned char)*key) ? cJSON_GetArrayItem(item, (int)strtol(key, NULL, 10))
                                            : cJSON_GetObjectItemCaseSensitive(item, key);
    return item;
}

bool has_json(api_reply reply, const char *path)
{
    return find_json(reply, path) != NULL;
}

const cJSON *json_at(api_reply reply, const char *path)
{
    const cJSON *item = find_json(reply, path);
    if (!item) reject(reply, "the reply has no %s", path);
    return item;
}

double number_at(api_reply reply, const char *path)
{
    const cJSON *item = json_at(reply, path);
    if (!cJSON_IsNumber(item)) reject(reply, "%s is not a number", path);
    return item->valuedouble;
}

const char *string_at(api_reply reply, const char *path)
{
    const cJSON *item = json_at(reply, path);
    if (!cJSON_IsString(item)) reject(reply, "%s is not a string", path);
    return item->valuestring;
}

static bool is_in(api_reply reply, const char *type)
{
    return !strcmp(reply.body.type, type);
}

static const api_named *named_tensors(api_reply reply)
{
    return read_safetensors(assert_media(assert_status(reply, 200), MEDIA_SAFETENSORS).body);
}

size_t output_count(api_reply reply)
{
    size_t count = 0;
    for (const api_named *each = named_tensors(reply); each->name; each++)
        count++;
    return count;
}

api_tensor output(api_reply reply, const char *name)
{
    if (is_in(assert_status(reply, 200), MEDIA_JSON)) return read_json_tensor(json_at(reply, name));
    for (const api_named *each = named_tensors(reply); each->name; each++)
        if (!strcmp(each->name, name)) return each->tensor;
    reject(reply, "the reply has no tensor %s", name);
}

api_tensor tensor_of(api_reply reply)
{
    if (is_in(assert_status(reply, 200), MEDIA_JSON)) return output(reply, "");
    if (is_in(reply, MEDIA_NPY)) return read_npy(reply.body);
    if (is_in(reply, MEDIA_RAW)) {
        const char *shape = find_header(reply.head, "X-Numd-Shape");
        return read_raw(reply.body, dtype_named(header(reply, "X-Numd-Dtype")), shape ? shape : "");
    }
    if (output_count(reply) != 1) reject(reply, "the reply does not have exactly one tensor");
    return named_tensors(reply)->tensor;
}

api_reply assert_status(api_reply reply, int status)
{
    set_context(reply.story);
    if (reply.status != status) give_up("wanted status %d", status);
    return reply;
}

api_reply assert_media(api_reply reply, const char *type)
{
    if (!is_in(reply, type)) reject(reply, "wanted a reply in %s", type);
    return reply;
}

void assert_header(api_reply reply, const char *name, const char *value)
{
    const char *got = header(reply, name);
    if (strcmp(got, value)) reject(reply, "%s is \"%s\", not \"%s\"", name, got, value);
}

void assert_contains(const char *whole, const char *part)
{
    if (!strstr(whole, part)) give_up("\"%s\" is not in \"%.600s\"", part, whole);
}

static bool holds(const cJSON *got, const cJSON *wanted)
{
    if (!got || got->type != wanted->type) return false;
    if (cJSON_IsNumber(wanted)) return got->valuedouble == wanted->valuedouble;
    if (cJSON_IsString(wanted)) return !strcmp(got->valuestring, wanted->valuestring);
    if (cJSON_IsArray(wanted) && cJSON_GetArraySize(got) != cJSON_GetArraySize(wanted))
        return false;
    int index = 0;
    for (const cJSON *part = wanted->child; part; part = part->next, index++)
        if (!holds(part->string ? cJSON_GetObjectItemCaseSensitive(got, part->string)
                                : cJSON_GetArrayItem(got, index),
                   part))
            return false;
    return true;
}

void assert_json_holds(api_reply reply, api_body wanted)
{
    if (!holds(json_at(reply, ""), parse_json(wanted))) reject(reply, "wanted %s", wanted.data);
}

static int status_of(const char *code)
{
    for (size_t i = 0; i < ND_COUNT(errors); i++)
        if (!strcmp(errors[i].code, code)) return errors[i].status;
    give_up("%s is no error code", code);
}

void assert_error(api_reply reply, const char *const *code_and_words)
{
    const char *code = code_and_words[0];
    assert_json(assert_status(reply, status_of(code)), "{'error': {'code': '%s'}}", code);
    const char *message = string_at(reply, "error.message");
    if (!*message) give_up("the error has no message");
    for (const char *const *word = code_and_words + 1; *word; word++)
        assert_contains(message, *word);
    if (reply.status == 429 || reply.status == 503) header(reply, "Retry-After");
    if (reply.status == 405) header(reply, "Allow");
}

void assert_malformed(api_reply reply)
{
    if (has_header(reply, "X-Numd-Instance")) {
        assert_refused(reply, "bad_request");
        return;
    }
    /* Some releases answer a transfer coding that they lack with 501. */
    if (reply.status != 501) assert_status(reply, 400);
    assert_contains(reply.body.data, "<html>");
}
