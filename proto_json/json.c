/* Builds the tree. cJSON's own parser is lenient, and writes a global that threads would race on.
 *
 * A bulk node is a cJSON_Raw whose valuestring points at its bracket in the text. A number's points
 * at its spelling. Both are marked as references, so that cJSON_Delete leaves them be. */
#include "proto_json/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "proto_json/bulk.h"
#include "proto_json/unicode.h"

/* More numbers than this in mixed lists mean a spoilt tensor, which is not worth a node each. */
#define MAX_MIXED_NUMBERS 1024

/* Nodes are charged in lots, each with room for the allocations of its key and its string. */
enum { NODE_LOT = 256, NODE_BYTES = 160 };

typedef struct {
    nd_scanner scanner;
    nd_wire_limits limits;
    uint64_t nodes, bulk_bytes, mixed_numbers;
    nd_stray stray; /* the latest, which saves scanning the lists around it again at each depth */
    nd_text keys;   /* a stack of seen_key, for the objects that are open */
} parser;

typedef struct {
    const char *name, *at;
} seen_key;

static bool parse_value(parser *p, cJSON *node);

static bool expected(parser *p, const char *wanted)
{
    nd_scanner_expected(&p->scanner, p->scanner.at, wanted);
    return false;
}

static bool out_of_memory(parser *p)
{
    p->scanner.status = nd_no_host_memory();
    return false;
}

static char peek(parser *p)
{
    p->scanner.at = nd_skip_space(p->scanner.at);
    return *p->scanner.at;
}

static bool take(parser *p, char c)
{
    const bool found = peek(p) == c;
    p->scanner.at += found;
    return found;
}

static bool within_structure(parser *p)
{
    if ((uint64_t)(p->scanner.at - p->scanner.start) - p->bulk_bytes <= p->limits.structure)
        return true;
    p->scanner.status =
        nd_fail(ND_TOO_LARGE, "the JSON holds more than %s of structure other than number lists",
                nd_size_show(p->limits.structure).text);
    return false;
}

static void refer_to_text(cJSON *node, int type, const char *at)
{
    node->type = type | cJSON_IsReference;
    node->valuestring = (char *)at;
}

/* Children join the tree before they are parsed, so that the root owns all there is to free. */
static cJSON *add_child(parser *p, cJSON *parent)
{
    if (++p->nodes % NODE_LOT == 0 && p->limits.charge) {
        p->scanner.status = p->limits.charge(p->limits.context, NODE_LOT * NODE_BYTES);
        if (p->scanner.status.code) return NULL;
    }
    cJSON *child = cJSON_CreateNull();
    if (child)
        cJSON_AddItemToArray(parent, child);
    else
        out_of_memory(p);
    return child;
}

static bool enter(parser *p)
{
    if (p->scanner.depth >= p->scanner.max_depth) {
        nd_scanner_too_deep(&p->scanner, p->scanner.at);
        return false;
    }
    p->scanner.depth++;
    p->scanner.at++;
    return true;
}

static bool leave(parser *p, char closer)
{
    p->scanner.depth--;
    return take(p, closer) || expected(p, closer == ']' ? "`,` or `]`" : "`,` or `}`");
}

static bool parse_mixed_list(parser *p, cJSON *list)
{
    const char *stray = p->stray.at;
    list->type = cJSON_Array;
    if (!enter(p)) return false;
    do {
        cJSON *item = add_child(p, list);
        if (!item || !parse_value(p, item)) return false;
        p->mixed_numbers += cJSON_IsNumber(item);
        if (p->mixed_numbers > MAX_MIXED_NUMBERS) {
            const char *kind = *stray == '{' ? "an object" : *stray == '"' ? "a string" : "null";
            nd_scanner_fail(&p->scanner, stray,
                            nd_fail(ND_BAD_ARGUMENT, "%s is in a list of numbers", kind));
            return false;
        }
    } while (take(p, ','));
    return leave(p, ']');
}

static bool parse_list(parser *p, cJSON *list)
{
    const char *start = p->scanner.at;
    const int depth = p->scanner.depth;
    const bool known_mixed = depth < ND_DEEPEST_NESTING && p->stray.lists[depth] == start;
    switch (known_mixed ? ND_BULK_MIXED : nd_bulk_scan(&p->scanner, &p->stray)) {
    case ND_BULK_MIXED: return parse_mixed_list(p, list);
    case ND_BULK_FAILED: return false;
    default:
        refer_to_text(list, cJSON_Raw, start);
        /* The outer brackets stand for the node, so they count as structure. */
        p->bulk_bytes += (uint64_t)(p->scanner.at - start) - 2;
        return true;
    }
}

static int compare_keys(const void *left, const void *right)
{
    const seen_key *a = left, *b = right;
    const int order = strcmp(a->name, b->name);
    return order ? order : (a->at > b->at) - (a->at < b->at);
}

/* Takes an object's keys, which start at that byte of the stack, off it. */
static bool pop_distinct_keys(parser *p, size_t base)
{
    if (p->keys.failed) return out_of_memory(p);
    seen_key *keys = (seen_key *)(p->keys.data + base);
    const size_t count = (p->keys.length - base) / sizeof *keys;
    p->keys.length = base;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 1; i < count; i++) {
        if (strcmp(keys[i - 1].name, keys[i].name)) continue;
        nd_scanner_fail(&p->scanner, keys[i].at,
                        nd_fail(ND_BAD_REQUEST, "duplicate key \"%.100s\"", keys[i].name));
        return false;
    }
    return true;
}

static bool parse_member(parser *p, cJSON *object)
{
    if (peek(p) != '"') return expected(p, "a key in double quotes");
    const char *at = p->scanner.at;
    cJSON *member = add_child(p, object);
    if (!member) return false;
    member->string = nd_scanner_string(&p->scanner);
    if (!member->string) return false;
    nd_text_append(&p->keys, &(seen_key){member->string, at}, sizeof(seen_key));
    return take(p, ':') ? parse_value(p, member) : expected(p, "`:`");
}

static bool parse_object(parser *p, cJSON *object)
{
    const size_t base = p->keys.length;
    object->type = cJSON_Object;
    if (!enter(p)) return false;
    if (peek(p) == '}') return leave(p, '}');
    do {
        if (!parse_member(p, object)) return false;
    } while (take(p, ','));
    return leave(p, '}') && pop_distinct_keys(p, base);
}

static bool parse_string(parser *p, cJSON *node)
{
    node->type = cJSON_String;
    node->valuestring = nd_scanner_string(&p->scanner);
    return node->valuestring != NULL;
}

static bool parse_word(parser *p, cJSON *node, const char *word, int type)
{
    if (strncmp(p->scanner.at, word, strlen(word))) return expected(p, "a value");
    p->scanner.at += strlen(word);
    node->type = type;
    node->valueint = type == cJSON_True;
    return true;
}

static bool parse_number(parser *p, cJSON *node)
{
    if (!nd_numeral_end(p->scanner.at)) return expected(p, "a value");
    nd_numeral numeral;
    nd_numeral_read(p->scanner.at, &numeral);
    double value;
    if (!nd_numeral_real(&numeral, &value)) {
        nd_scanner_fail(
            &p->scanner, numeral.start,
            nd_fail(ND_BAD_ARGUMENT, "%.*s does not fit f64", ND_NUMERAL_TEXT(&numeral)));
        return false;
    }
    refer_to_text(node, cJSON_Number, numeral.start);
    /* cJSON's setter also casts to int, which is undefined for NaN. */
    if (!isnan(value)) cJSON_SetNumberHelper(node, value);
    node->valuedouble = value;
    p->scanner.at = numeral.end;
    return true;
}

static bool parse_by_first_character(parser *p, cJSON *node)
{
    switch (peek(p)) {
    case '{': return parse_object(p, node);
    case '[': return parse_list(p, node);
    case '"': return parse_string(p, node);
    case 't': return parse_word(p, node, "true", cJSON_True);
    case 'f': return parse_word(p, node, "false", cJSON_False);
    case 'n': return parse_word(p, node, "null", cJSON_NULL);
    default: return parse_number(p, node);
    }
}

static bool parse_value(parser *p, cJSON *node)
{
    return parse_by_first_character(p, node) && within_structure(p);
}

static nd_status parse_document(nd_json *json, nd_wire_limits limits)
{
    ND_TRY(nd_text_status(&json->text));
    ND_TRY(nd_text_to_utf8(&json->text));
    const char *text = json->text.data;
    if (!json->text.length || nd_skip_space(text) == text + json->text.length)
        return nd_fail(ND_BAD_REQUEST, "the body is empty, but JSON was expected");
    json->root = cJSON_CreateNull();
    if (!json->root) return nd_no_host_memory();

    parser p = {
        .scanner = {.start = text,
                    .at = text,
                    .end = text + json->text.length,
                    .max_depth = ND_MIN(limits.nesting, ND_DEEPEST_NESTING)},
        .limits = limits,
    };
    if (parse_value(&p, json->root) && (peek(&p) || p.scanner.at != p.scanner.end))
        expected(&p, "the end of the text");
    nd_text_free(&p.keys);
    return p.scanner.status;
}

nd_status nd_json_parse(nd_text *text, nd_wire_limits limits, nd_json *out)
{
    *out = (nd_json){.text = *text};
    *text = (nd_text){0};
    const nd_status st = parse_document(out, limits);
    if (st.code) nd_json_free(out);
    return st;
}

void nd_json_free(nd_json *json)
{
    cJSON_Delete(json->root);
    json->root = NULL;
    nd_text_free(&json->text);
}
