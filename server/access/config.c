/* Messages end up in logs, and a slip can put a token anywhere in the file. So they quote no value,
 * and no key that is long enough to be a token. */
#include "server/access/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "proto_json/json.h"

/* A request's token is compared with all of them, so their number is bounded. */
#define MOST_TOKENS 4096

typedef struct nd_token {
    char text[ND_LONGEST_TOKEN]; /* padded with NULs, so that its length shows in no comparison */
    const nd_caller *owner;
} nd_token;

static bool is_quotable(const char *key)
{
    return strlen(key) < ND_SHORTEST_TOKEN;
}

static nd_status refuse_key(const char *key, const char *valid)
{
    if (!is_quotable(key)) return nd_fail(ND_BAD_ARGUMENT, "a key is not %s", valid);
    return nd_fail(ND_BAD_ARGUMENT, "the key \"%s\" is not %s", key, valid);
}

/* ---- Tokens ---- */

static bool is_visible_ascii(const char *text)
{
    while (*text > ' ' && *text < 0x7f)
        text++;
    return !*text;
}

static nd_status add_token(nd_config *config, const nd_caller *owner, const cJSON *node)
{
    const char *text = cJSON_GetStringValue(node);
    if (!text) return nd_fail(ND_BAD_ARGUMENT, "token must be a string, or a list of one or more");
    const size_t length = strlen(text);
    if (length < ND_SHORTEST_TOKEN || length > ND_LONGEST_TOKEN || !is_visible_ascii(text))
        return nd_fail(ND_BAD_ARGUMENT,
                       "a token must be %d to %d ASCII characters without spaces; "
                       "`openssl rand -hex 32` makes one",
                       ND_SHORTEST_TOKEN, ND_LONGEST_TOKEN);
    const nd_caller *earlier = nd_config_bearer(config, text);
    if (earlier)
        return nd_fail(ND_BAD_ARGUMENT, "it repeats a token of client number %td",
                       earlier - config->callers + 1);
    if (config->token_count == MOST_TOKENS)
        return nd_fail(ND_BAD_ARGUMENT, "there may be at most %d tokens", MOST_TOKENS);

    nd_token *token = &config->tokens[config->token_count++];
    memcpy(token->text, text, length);
    token->owner = owner;
    return nd_ok();
}

static nd_status add_tokens(nd_config *config, const nd_caller *owner, const cJSON *node)
{
    if (!cJSON_IsArray(node)) return add_token(config, owner, node);
    for (const cJSON *item = node->child; item; item = item->next)
        ND_TRY(add_token(config, owner, item));
    return nd_ok();
}

const nd_caller *nd_config_bearer(const nd_config *config, const char *token)
{
    char padded[ND_LONGEST_TOKEN] = {0};
    const size_t length = strlen(token);
    if (length > sizeof padded) return NULL;
    memcpy(padded, token, length); /* NOLINT(bugprone-not-null-terminated-result) */
    const nd_caller *owner = NULL;
    for (size_t i = 0; i < config->token_count; i++)
        if (nd_same_secret(config->tokens[i].text, padded, sizeof padded))
            owner = config->tokens[i].owner;
    return owner;
}

/* ---- A client's other keys ---- */

static nd_status read_size(const cJSON *node, uint64_t *out)
{
    int64_t number;
    if (cJSON_IsNumber(node) && !nd_json_integer(node, &number).code && number >= 0)
        *out = (uint64_t)number;
    else if (!cJSON_IsString(node) || nd_parse_size(node->valuestring, out).code)
        return nd_fail(ND_BAD_ARGUMENT, "%s must be a size like 4096, \"512MiB\" or \"8GB\"",
                       node->string);
    return nd_ok();
}

static nd_status read_priority(const cJSON *node, nd_priority *out)
{
    for (*out = 0; *out < ND_PRIORITY_COUNT; ++*out)
        if (cJSON_IsString(node) && !strcmp(node->valuestring, nd_priority_name(*out)))
            return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "priority must be \"low\", \"normal\" or \"high\"");
}

static nd_status read_role(const cJSON *node, nd_role role, nd_role *out)
{
    if (!cJSON_IsBool(node))
        return nd_fail(ND_BAD_ARGUMENT, "%s must be true or false", node->string);
    if (cJSON_IsTrue(node) && *out != ND_ADMIN) *out = role;
    return nd_ok();
}

static nd_status read_key(nd_config *config, nd_caller *caller, const cJSON *node)
{
    const char *key = node->string;
    if (!strcmp(key, "token")) return add_tokens(config, caller, node);
    if (!strcmp(key, "memory")) return read_size(node, &caller->terms.memory);
    if (!strcmp(key, "host_memory")) return read_size(node, &caller->terms.host_memory);
    if (!strcmp(key, "disk")) return read_size(node, &caller->terms.disk);
    if (!strcmp(key, "priority")) return read_priority(node, &caller->terms.priority);
    if (!strcmp(key, "admin")) return read_role(node, ND_ADMIN, &caller->role);
    if (!strcmp(key, "monitor")) return read_role(node, ND_MONITOR, &caller->role);
    return refuse_key(key, "token, memory, host_memory, disk, priority, admin or monitor");
}

static nd_status read_caller(nd_config *config, nd_caller *caller, const cJSON *node)
{
    if (nd_check_label(node->string, "client").code)
        return nd_fail(ND_BAD_ARGUMENT, "its name is not 1 to %d letters, digits, _ or -",
                       ND_MAX_LABEL);
    if (!cJSON_IsObject(node))
        return nd_fail(ND_BAD_ARGUMENT, "it is %s, not an object", nd_json_kind(node));
    *caller = (nd_caller){.terms = ND_USUAL_TERMS};
    snprintf(caller->name, sizeof caller->name, "%s", node->string);

    const size_t tokens_before = config->token_count;
    for (const cJSON *member = node->child; member; member = member->next)
        ND_TRY(read_key(config, caller, member));
    if (caller->role != ND_TENANT && config->token_count == tokens_before)
        return nd_fail(ND_BAD_ARGUMENT, "an admin or a monitor needs a token");
    return nd_ok();
}

const nd_caller *nd_config_named(const nd_config *config, const char *name)
{
    for (size_t i = 0; i < config->caller_count; i++)
        if (!strcmp(config->callers[i].name, name)) return &config->callers[i];
    return NULL;
}

/* ---- The document ---- */

static nd_status read_document(const cJSON *root, nd_config *out)
{
    const cJSON *clients = nd_json_member(root, "clients");
    for (const cJSON *member = root->child; member && cJSON_IsObject(root); member = member->next)
        if (member != clients) return refuse_key(member->string, "\"clients\"");
    if (!cJSON_IsObject(clients))
        return nd_fail(ND_BAD_ARGUMENT, "it must look like {\"clients\": {\"NAME\": {...}}}");

    out->callers = calloc((size_t)cJSON_GetArraySize(clients) + 1, sizeof *out->callers);
    out->tokens = calloc(MOST_TOKENS, sizeof *out->tokens);
    if (!out->callers || !out->tokens) return nd_no_host_memory();
    for (const cJSON *node = clients->child; node; node = node->next) {
        nd_status st = read_caller(out, &out->callers[out->caller_count++], node);
        if (is_quotable(node->string))
            nd_status_locate(&st, "client \"%s\"", node->string);
        else
            nd_status_locate(&st, "client number %zu", out->caller_count);
        ND_TRY(st);
    }
    return nd_ok();
}

/* The parser quotes what it found, so only the place, which it puts first, is passed on. */
static nd_status refuse_syntax(const nd_status *found)
{
    static const char place[] = "JSON line";
    if (found->code == ND_OUT_OF_MEMORY) return *found;
    if (strncmp(found->message, place, strlen(place)))
        return nd_fail(ND_BAD_ARGUMENT, "it is empty, or is not JSON");
    return nd_fail(ND_BAD_ARGUMENT, "%.*s: the syntax is wrong, or a key is repeated",
                   (int)strcspn(found->message, ":"), found->message);
}

nd_status nd_config_parse(const void *bytes, size_t length, nd_config *out)
{
    *out = (nd_config){0};
    nd_text text = {0};
    nd_json json;
    nd_text_append(&text, bytes, length);
    nd_status st = nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &json);
    st = st.code ? refuse_syntax(&st) : read_document(json.root, out);
    nd_json_free(&json);
    if (st.code) nd_config_free(out);
    return st;
}

void nd_config_free(nd_config *config)
{
    free(config->callers);
    free(config->tokens);
    *config = (nd_config){0};
}
