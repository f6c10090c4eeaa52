#include "clients/c/reply.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "clients/c/spec.h"

/* If line is that header, value gets as much of it as fits. */
static void take_header(const char *line, const char *name, char *value, size_t capacity)
{
    const char *colon = strchr(line, ':');
    if (colon && (size_t)(colon - line) == strlen(name) && !strncasecmp(line, name, strlen(name)))
        snprintf(value, capacity, "%s", colon + 1 + strspn(colon + 1, " \t"));
}

static bool take_number(const char *line, const char *name, uint64_t *value)
{
    char digits[24] = "";
    take_header(line, name, digits, sizeof digits);
    if (digits[0]) *value = strtoull(digits, NULL, 10);
    return digits[0];
}

void nd_reply_head_add(nd_reply_head *head, const char *line, size_t length)
{
    char text[256] = {0};
    while (length && isspace((unsigned char)line[length - 1]))
        length--;
    length = ND_MIN(length, sizeof text - 1);
    memcpy(text, line, length);

    if (!strncmp(text, "HTTP/", 5))
        *head = (nd_reply_head){.status = strtol(text + strcspn(text, " "), NULL, 10)};
    take_header(text, "X-Numd-Instance", head->instance, sizeof head->instance);
    take_header(text, "ETag", head->etag, sizeof head->etag);
    take_header(text, "X-Numd-Dtype", head->dtype, sizeof head->dtype);
    take_header(text, "X-Numd-Shape", head->shape, sizeof head->shape);
    take_number(text, "Content-Length", &head->length);
    head->is_staged |= take_number(text, "X-Numd-Staged-At", &head->staged_at);
}

numd_status nd_reply_head_spec(const nd_reply_head *head, nd_spec *out)
{
    ND_CLIENT_TRY(nd_error_adopt(nd_dtype_parse(head->dtype, &out->dtype), NUMD_BAD_REPLY));
    return nd_error_adopt(nd_shape_parse(head->shape, &out->shape), NUMD_BAD_REPLY);
}

numd_status nd_reply_parse(nd_text *body, nd_json *out)
{
    nd_wire_limits limits = ND_DEFAULT_WIRE_LIMITS;
    limits.structure = ND_MAX_JSON_REPLY; /* a list of buffers is all structure */
    return nd_error_adopt(nd_json_parse(body, limits, out), NUMD_BAD_REPLY);
}

const char *nd_reply_string(const cJSON *object, const char *key)
{
    return cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(object, key));
}

numd_status nd_reply_integer(const cJSON *object, const char *key, int64_t *out)
{
    const cJSON *item = cJSON_GetObjectItemCaseSensitive(object, key);
    if (!item) return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply has no \"%s\"", key);
    return nd_error_adopt(nd_json_integer(item, out), NUMD_BAD_REPLY);
}

static void record_details(const cJSON *object, nd_error *error)
{
    size_t count = 0;
    for (const cJSON *item = object->child; item && count < ND_COUNT(error->details);
         item = item->next) {
        if (!cJSON_IsNumber(item) || nd_json_integer(item, &error->details[count].value).code)
            continue;
        snprintf(error->details[count++].key, sizeof error->details[0].key, "%s", item->string);
    }
}

numd_status nd_reply_refusal(const nd_reply_head *head, nd_text *body, const char *url)
{
    nd_json json = {0};
    const cJSON *object = NULL;
    if (!nd_reply_parse(body, &json)) object = cJSON_GetObjectItemCaseSensitive(json.root, "error");
    const char *code = nd_reply_string(object, "code");
    const char *message = nd_reply_string(object, "message");

    nd_error *error = nd_last_error();
    if (object && code && message) {
        nd_error_word(NUMD_REFUSED, "%s", message);
        snprintf(error->code, sizeof error->code, "%s", code);
        record_details(object, error);
    } else {
        nd_error_word(NUMD_BAD_REPLY,
                      "the server at %s gave HTTP status %ld, but no error of numd's", url,
                      head->status);
    }
    nd_json_free(&json);
    return error->status;
}

numd_status nd_reply_buffer(const cJSON *info, numd_tensor *out)
{
    const char *dtype = nd_reply_string(info, "dtype");
    const cJSON *shape = cJSON_GetObjectItemCaseSensitive(info, "shape");
    if (!dtype || !shape || !nd_reply_string(info, "name"))
        return nd_error_raise(NUMD_BAD_REPLY, "the daemon's reply does not describe a buffer");
    nd_spec spec = {0};
    ND_CLIENT_TRY(nd_error_adopt(nd_dtype_parse(dtype, &spec.dtype), NUMD_BAD_REPLY));
    ND_CLIENT_TRY(nd_error_adopt(nd_json_shape(shape, &spec.shape), NUMD_BAD_REPLY));
    *out = nd_tensor_of(&spec);
    return NUMD_OK;
}
