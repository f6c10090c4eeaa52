#include "proto_json/json_print.h"

#include <string.h>

#include "proto_json/numeral.h"

void nd_json_begin_value(nd_text *out, const char *key)
{
    if (out->length && !strchr("[{", out->data[out->length - 1])) nd_text_print(out, ",");
    if (!key) return;
    nd_text_quote(out, key);
    nd_text_print(out, ":");
}

/* The parser has checked the list, whose only strings are words such as "NaN". */
static const char *end_of_bulk(const char *at)
{
    int depth = 0;
    do {
        depth += (*at == '[') - (*at == ']');
        at++;
    } while (depth > 0);
    return at;
}

void nd_json_print(nd_text *out, const cJSON *node)
{
    const char *text = node->valuestring;
    nd_json_begin_value(out, node->string);
    if (nd_json_is_bulk(node)) {
        nd_text_append(out, text, (size_t)(end_of_bulk(text) - text));
    } else if (cJSON_IsNumber(node)) {
        nd_text_append(out, text, (size_t)(nd_numeral_end(text) - text));
    } else if (cJSON_IsString(node)) {
        nd_text_quote(out, text);
    } else if (cJSON_IsArray(node) || cJSON_IsObject(node)) {
        nd_text_print(out, cJSON_IsArray(node) ? "[" : "{");
        for (const cJSON *child = node->child; child; child = child->next)
            nd_json_print(out, child);
        nd_text_print(out, cJSON_IsArray(node) ? "]" : "}");
    } else {
        nd_text_print(out, cJSON_IsNull(node) ? "null" : cJSON_IsTrue(node) ? "true" : "false");
    }
}
