#include "clients/c/info.h"

#include <inttypes.h>

#include "clients/c/call.h"

enum { LONGEST_LIST = 64 };

typedef struct {
    numd_fact_visitor visit;
    void *context;
    nd_text key, value; /* of the node in hand */
} walk;

static void print_number(nd_text *text, const char *before, double value)
{
    char number[ND_NUMBER_CAPACITY];
    nd_argument_print(value, number);
    nd_text_print(text, "%s%s", before, number);
}

/* False if node has no text of its own. */
static bool print_value(nd_text *text, const cJSON *node)
{
    double list[LONGEST_LIST];
    size_t count = 0;
    int64_t whole;
    if (nd_json_is_bulk(node)) {
        if (nd_json_reals(node, list, ND_COUNT(list), &count).code) return false;
        nd_text_print(text, "[");
        for (size_t i = 0; i < count; i++)
            print_number(text, i ? ", " : "", list[i]);
        nd_text_print(text, "]");
    } else if (cJSON_IsString(node)) {
        nd_text_print(text, "%s", node->valuestring);
    } else if (cJSON_IsBool(node)) {
        nd_text_print(text, "%s", cJSON_IsTrue(node) ? "true" : "false");
    } else if (!cJSON_IsNumber(node)) {
        return false;
    } else if (nd_json_integer(node, &whole).code) {
        print_number(text, "", node->valuedouble);
    } else {
        nd_text_print(text, "%" PRId64, whole);
    }
    return true;
}

static void visit_facts(walk *facts, const cJSON *node)
{
    const size_t stem = facts->key.length;
    facts->value.length = 0;
    if (print_value(&facts->value, node)) {
        if (stem && !facts->value.failed)
            facts->visit(facts->context, facts->key.data, facts->value.data);
        return;
    }
    size_t index = 0;
    for (const cJSON *child = node->child; child; child = child->next, index++) {
        facts->key.length = stem;
        if (child->string)
            nd_text_print(&facts->key, "%s%s", stem ? "." : "", child->string);
        else
            nd_text_print(&facts->key, "%s%zu", stem ? "." : "", index);
        if (!facts->key.failed) visit_facts(facts, child);
    }
}

numd_status nd_request_facts(numd_client *client, nd_request request, numd_fact_visitor visit,
                             void *context)
{
    nd_json json = {0};
    request.json = &json;
    numd_status status = nd_request_send(client, &request);
    if (!status && visit) {
        walk facts = {visit, context};
        visit_facts(&facts, json.root);
        if (facts.key.failed || facts.value.failed) status = nd_error_no_memory();
        nd_text_free(&facts.key);
        nd_text_free(&facts.value);
    }
    nd_json_free(&json);
    return status;
}

numd_status numd_server_info(numd_client *client, numd_fact_visitor visit, void *context)
{
    ND_REQUIRE(client);
    ND_REQUIRE(visit);
    nd_request request = {.method = "GET", .accept = ND_FORMAT_JSON};
    nd_text_print(&request.target, "/v1/info");
    return nd_request_facts(client, request, visit, context);
}

numd_status numd_snapshot(numd_client *client, numd_fact_visitor visit, void *context)
{
    ND_REQUIRE(client);
    nd_request request = {.method = "POST", .accept = ND_FORMAT_JSON};
    nd_text_print(&request.target, "/v1/snapshots");
    return nd_request_facts(client, request, visit, context);
}
