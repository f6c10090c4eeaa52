#include "clients/cli/checkpoint/document.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "clients/c/draft.h"
#include "proto_json/numeral.h"

/* A bulk list's only strings are words such as "NaN", so all of its brackets count. */
static const char *bulk_end(const char *at)
{
    int depth = 0;
    do {
        depth += (*at == '[') - (*at == ']');
        at++;
    } while (depth);
    return at;
}

/* Gives every node that points into the parsed text a copy of its spelling. */
static bool copy_spellings(cJSON *node)
{
    const char *start = node->valuestring;
    if (cJSON_IsNumber(node) || nd_json_is_bulk(node)) {
        const char *end = cJSON_IsNumber(node) ? nd_numeral_end(start) : bulk_end(start);
        node->valuestring = strndup(start, end - start);
        node->type = cJSON_Raw;
        return node->valuestring;
    }
    for (cJSON *child = node->child; child; child = child->next)
        if (!copy_spellings(child)) return false;
    return true;
}

nd_status nd_document_parse(const char *text, size_t length, cJSON **out)
{
    nd_text copy = {0};
    nd_json json;
    *out = NULL;
    nd_text_append(&copy, text, length);
    nd_status st = nd_json_parse(&copy, ND_DEFAULT_WIRE_LIMITS, &json);
    if (!st.code && !cJSON_IsObject(json.root))
        st = nd_fail(ND_BAD_REQUEST, "expected a JSON object, not %s", nd_json_kind(json.root));
    if (!st.code && !copy_spellings(json.root)) st = nd_no_host_memory();
    if (!st.code) {
        *out = json.root;
        json.root = NULL;
    }
    nd_json_free(&json);
    return st;
}

nd_status nd_document_read(const char *path, cJSON **out)
{
    struct stat about;
    *out = NULL;
    if (lstat(path, &about) && errno == ENOENT) return nd_ok();
    if (stat(path, &about)) return nd_system_failure();
    const size_t size = about.st_size;
    if (!S_ISREG(about.st_mode) || size == 0 || size > ND_DEFAULT_WIRE_LIMITS.structure)
        return nd_fail(ND_BAD_ARGUMENT, "this is empty, too large, or not a regular file");
    FILE *file = fopen(path, "rbe");
    if (!file) return nd_system_failure();
    char *text = malloc(size);
    const nd_status st =
        text ? nd_document_parse(text, fread(text, 1, size, file), out) : nd_no_host_memory();
    free(text);
    fclose(file);
    return st;
}

nd_status nd_document_write(const char *path, const cJSON *document)
{
    char *text = cJSON_Print(document);
    nd_draft draft;
    nd_status st = text ? nd_draft_open(path, &draft) : nd_no_host_memory();
    if (!st.code) {
        fprintf(draft.file, "%s\n", text);
        st = nd_draft_commit(&draft);
    }
    cJSON_free(text);
    return st;
}

nd_status nd_document_print(const cJSON *document, nd_text *out)
{
    char *text = cJSON_PrintUnformatted(document);
    if (!text) return nd_no_host_memory();
    nd_text_append(out, text, strlen(text));
    cJSON_free(text);
    return nd_text_status(out);
}

cJSON *nd_member(const cJSON *object, const char *key)
{
    cJSON *member = cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
    return cJSON_IsNull(member) ? NULL : member;
}

nd_status nd_member_set(cJSON *object, const char *key, cJSON *value)
{
    if (cJSON_GetObjectItemCaseSensitive(object, key)
            ? cJSON_ReplaceItemInObjectCaseSensitive(object, key, value)
            : cJSON_AddItemToObject(object, key, value))
        return nd_ok();
    cJSON_Delete(value);
    return nd_no_host_memory();
}
