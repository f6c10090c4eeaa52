/* JSON that sets things up: an optimizer's definition, a step's or an op's arguments, and the
 * config file. A definition prints as one that reads the same, and a config's tokens name their
 * clients and appear in no message. */
#include "server/access/config.h"
#include "server/engine/call.h"
#include "server/ops/table.h"
#include "server/optim/step.h"
#include "tests/fuzz/fuzz.h"

static nd_text print_definition(const nd_definition *definition)
{
    nd_text text = text_of("{", 1);
    nd_definition_print(definition, &text);
    nd_text_print(&text, "}");
    return text;
}

static void reread(const nd_definition *definition)
{
    nd_text printed = print_definition(definition);
    nd_json json;
    nd_definition again;
    REQUIRE_OK(nd_parse_json_text(printed.data, &(nd_charge){0}, &json));
    REQUIRE_OK(nd_definition_read(json.root, NULL, &again));
    REQUIRE_OK(nd_definition_check_fit(definition, &again));
    nd_text reprinted = print_definition(&again);
    REQUIRE(same_text(&printed, &reprinted));
    for (size_t i = 0; i < definition->member_count; i++)
        REQUIRE(nd_definition_find(&again, definition->members[i].name) == (ptrdiff_t)i);
    nd_definition_free(&again);
    nd_json_free(&json);
    nd_text_free(&printed);
    nd_text_free(&reprinted);
}

/* step is an object of arguments, or NULL. */
static void try_optimizer(const cJSON *json, const cJSON *step)
{
    nd_step_arguments arguments;
    nd_definition definition;
    nd_step_arguments_open(&arguments, NULL);
    if (accepted(nd_definition_read(json, NULL, &definition))) {
        reread(&definition);
        REQUIRE_OK(nd_step_settle(&definition, &arguments, NULL));
        bool sound = cJSON_IsObject(step);
        for (const cJSON *member = sound ? step->child : NULL; member; member = member->next)
            sound = sound && accepted(nd_step_set_json(&arguments, member));
        if (sound) accepted(nd_step_settle(&definition, &arguments, NULL));
    }
    nd_definition_free(&definition);
    nd_step_arguments_close(&arguments);
}

static void try_call(const char *name, const cJSON *arguments)
{
    const nd_op *op;
    if (!cJSON_IsObject(arguments) || !accepted(nd_op_find(name, &op))) return;
    nd_call call;
    nd_call_open(&call, op);
    for (const cJSON *member = arguments->child; member; member = member->next)
        if (nd_call_find_input(&call, member->string) < 0)
            accepted(nd_call_set_json(&call, member));
    accepted(nd_call_check(&call));
    nd_call_close(&call);
}

/* Only the seeds' tokens have this mark, so a message with one quotes a token, wherever it was. */
static void require_no_token(const nd_status *st)
{
    for (const char *at = st->message; (at = strchr(at, '~')); at++)
        REQUIRE(strspn(at, "~") < ND_SHORTEST_TOKEN);
}

static void require_owner(const nd_config *config, const nd_caller *owner, const cJSON *token)
{
    REQUIRE(strlen(token->valuestring) >= ND_SHORTEST_TOKEN);
    REQUIRE(nd_config_bearer(config, token->valuestring) == owner);
    REQUIRE(!nd_config_bearer(config, ""));
}

static void try_config(const uint8_t *data, size_t size, const cJSON *json)
{
    nd_config config;
    const nd_status st = nd_config_parse(data, size, &config);
    require_no_token(&st);
    if (!accepted(st)) return;
    REQUIRE(json && json->child);
    for (const cJSON *client = json->child->child; client; client = client->next) {
        const nd_caller *caller = nd_config_named(&config, client->string);
        const cJSON *tokens = cJSON_GetObjectItemCaseSensitive(client, "token");
        const bool admin = cJSON_IsTrue(cJSON_GetObjectItemCaseSensitive(client, "admin"));
        REQUIRE(caller && (caller->role == ND_ADMIN) == admin && (tokens || !admin));
        if (tokens && cJSON_IsString(tokens)) require_owner(&config, caller, tokens);
        for (const cJSON *token = tokens ? tokens->child : NULL; token; token = token->next)
            require_owner(&config, caller, token);
    }
    nd_config_free(&config);
}

/* An input is a config, [definition, step], or [op, arguments]. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    nd_text text = text_of(data, size);
    nd_json json;
    const bool parses = accepted(nd_json_parse(&text, ND_DEFAULT_WIRE_LIMITS, &json));
    const cJSON *first = parses && cJSON_IsArray(json.root) ? json.root->child : NULL;
    if (!first)
        try_config(data, size, parses ? json.root : NULL);
    else if (cJSON_IsString(first))
        try_call(first->valuestring, first->next);
    else
        try_optimizer(first, first->next);
    nd_json_free(&json);
    return 0;
}
