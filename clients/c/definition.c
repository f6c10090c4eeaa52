/* A definition grows as pieces of JSON text. The daemon judges what they say. */
#include <stdlib.h>

#include "clients/c/call.h"
#include "clients/c/optimizer.h"

struct numd_definition {
    nd_text settings;               /* the optimizer's own, each after a comma but the algorithm */
    nd_text earlier_groups;         /* each followed by a comma */
    nd_text params, group_settings; /* of the group under way */
    bool grouped;
    nd_error fault; /* the first failure in filling it in */
};

numd_status numd_definition_new(const char *algorithm, numd_definition **out)
{
    ND_REQUIRE(out);
    *out = NULL;
    ND_REQUIRE(algorithm);
    numd_definition *definition = calloc(1, sizeof *definition);
    if (!definition) return nd_error_no_memory();
    nd_text_print(&definition->settings, "\"algorithm\":");
    nd_text_quote(&definition->settings, algorithm);
    *out = definition;
    return NUMD_OK;
}

void numd_definition_free(numd_definition *definition)
{
    if (!definition) return;
    nd_text_free(&definition->settings);
    nd_text_free(&definition->earlier_groups);
    nd_text_free(&definition->params);
    nd_text_free(&definition->group_settings);
    free(definition);
}

/* Whether the definition can take argument. If that is NULL, it remembers so. */
static bool accepts(numd_definition *definition, const char *argument, const char *what)
{
    if (!definition || definition->fault.status) return false;
    if (argument) return true;
    nd_error_word(NUMD_INVALID, "%s is NULL", what);
    definition->fault = *nd_last_error();
    return false;
}

void numd_definition_param(numd_definition *definition, const char *name)
{
    if (!accepts(definition, name, "name")) return;
    if (definition->params.length) nd_text_print(&definition->params, ",");
    nd_text_quote(&definition->params, name);
}

static void append(nd_text *text, const nd_text *piece)
{
    if (piece->length) nd_text_append(text, piece->data, piece->length);
    text->failed |= piece->failed;
}

void numd_definition_text(numd_definition *definition, const char *key, const char *value)
{
    if (!accepts(definition, key, "key") || !accepts(definition, value, "value")) return;
    nd_text *out = definition->grouped ? &definition->group_settings : &definition->settings;
    nd_text_print(out, ",");
    nd_text_quote(out, key);
    nd_text_print(out, ":");
    nd_argument_print_json(out, value);
}

void numd_definition_number(numd_definition *definition, const char *key, double value)
{
    char text[ND_NUMBER_CAPACITY];
    nd_argument_print(value, text);
    numd_definition_text(definition, key, text);
}

static void print_group(nd_text *out, const numd_definition *definition, const char *before,
                        const char *after)
{
    nd_text_print(out, "%s\"params\":[", before);
    append(out, &definition->params);
    nd_text_print(out, "]");
    append(out, &definition->group_settings);
    nd_text_print(out, "%s", after);
}

void numd_definition_group(numd_definition *definition)
{
    if (!definition) return;
    if (definition->grouped || definition->params.length)
        print_group(&definition->earlier_groups, definition, "{", "},");
    definition->params.length = definition->group_settings.length = 0;
    definition->grouped = true;
}

static nd_text print_definition(const numd_definition *definition)
{
    nd_text body = {0};
    nd_text_print(&body, "{");
    append(&body, &definition->settings);
    if (definition->grouped) {
        nd_text_print(&body, ",\"groups\":[");
        append(&body, &definition->earlier_groups);
        print_group(&body, definition, "{", "}]}");
    } else {
        print_group(&body, definition, ",", "}");
    }
    return body;
}

numd_status numd_optimizer_define(numd_client *client, const char *name,
                                  const numd_definition *definition, numd_optimizer **out)
{
    ND_CLIENT_TRY(nd_optimizer_check(client, name, out));
    ND_REQUIRE(definition);
    if (definition->fault.status) return nd_error_restore(&definition->fault);

    nd_text body = print_definition(definition);
    numd_status status = body.failed ? nd_error_no_memory() : NUMD_OK;
    if (!status) {
        nd_request request = nd_optimizer_request("PUT", name, "");
        request.content_type = ND_FORMAT_JSON;
        request.body = body.data;
        request.length = body.length;
        status = nd_optimizer_open(client, name, request, out);
    }
    nd_text_free(&body);
    return status;
}
