/* The daemon's facts about itself, flattened to text so that new ones need no new library. */
#include "clients/c/request.h"
#include "proto_json/number.h"

typedef struct {
    numd_fact_visitor visit;
    void *context;
    nd_text key; /* of the node in hand */
} walk;

static void visit_facts(walk *facts, const cJSON *node)
{
    char number[ND_NUMBER_CAPACITY];
    int64_t whole;
    const char *value = cJSON_GetStringValue(node);
    if (cJSON_IsBool(node)) value = cJSON_IsTrue(node) ? "true" : "false";
    if (cJSON_IsNumber(node)) {
        if (nd_json_integer(node, &whole).code)
            nd_number_print(ND_F64, &node->valuedouble, 0, number);
        else
            nd_number_print(ND_I64, &whole, 0, number);
        value = number;
    }
    if (value && facts->key.length) facts->visit(facts->context, facts->key.data, value);
    if (!cJSON_IsObject(node)) return;

    const size_t stem = facts->key.length;
    for (const cJSON *child = node->child; child; child = child->next) {
        facts->key.length = stem;
        nd_text_print(&facts->key, "%s%s", stem ? "." : "", child->string);
        if (!facts->key.failed) visit_facts(facts, child);
    }
}

numd_status numd_server_info(numd_client *client, numd_fact_visitor visit, void *context)
{
    ND_REQUIRE(client);
    ND_REQUIRE(visit);
    nd_json json = {0};
    nd_request request = {.method = "GET", .accept = ND_FORMAT_JSON, .json = &json};
    nd_text_print(&request.target, "/v1/info");
    numd_status status = nd_request_send(client, &request);
    if (!status) {
        walk facts = {visit, context};
        visit_facts(&facts, json.root);
        if (facts.key.failed) status = nd_error_no_memory();
        nd_text_free(&facts.key);
    }
    nd_json_free(&json);
    return status;
}
