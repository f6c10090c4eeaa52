/* The claims that a stop hands over to the next daemon, as one value of a snapshot's metadata. */
#include <inttypes.h>
#include <stdio.h>

#include "server/engine/argument.h"
#include "server/snapshots/format.h"

static void print_claim(void *json, const nd_claim *claim)
{
    const bool is_run = claim->key.kind == ND_RUN_KEY;
    const nd_key *run = is_run ? &claim->key : &claim->run;
    nd_text_item(json, "{\"process\": %" PRId64, claim->owner.process);
    nd_text_member(json, "host", claim->owner.host);
    nd_text_member(json, "owner", claim->owner.id);
    nd_text_member(json, "instance", claim->instance.text);
    nd_text_member(json, "optimizer", is_run ? "" : claim->key.name);
    nd_text_member(json, "run", run->name);
    nd_text_item(json, "\"lapsed\": %s", claim->lapsed ? "true" : "false");
    nd_text_item(json, "\"worker\": %d, \"rank\": %d, \"temporary\": %s}",
                 is_run ? ND_ALONE : claim->key.member, run->member,
                 claim->temporary ? "true" : "false");
}

void nd_snapshot_print_claims(nd_client *client, nd_text *out)
{
    nd_text_print(out, "{\"claims\": [");
    nd_claims_each(&client->owners, print_claim, out);
    nd_text_print(out, "]}");
}

static const char *text_of(const cJSON *item, const char *key)
{
    const char *text = cJSON_GetStringValue(nd_json_member(item, key));
    return text ? text : "";
}

static nd_status read_claim(nd_client *client, const cJSON *item)
{
    int64_t numbers[3];
    static const char *const keys[ND_COUNT(numbers)] = {"process", "worker", "rank"};
    for (size_t i = 0; i < ND_COUNT(numbers); i++) {
        const cJSON *number = nd_json_member(item, keys[i]);
        if (!number) return nd_fail(ND_BAD_REQUEST, "a claim lacks its %s", keys[i]);
        ND_TRY(nd_json_integer(number, &numbers[i]));
    }
    const nd_key optimizer = nd_optimizer_key(text_of(item, "optimizer"), (int)numbers[1]);
    const nd_key run = nd_run_key(text_of(item, "run"), (int)numbers[2]);
    nd_claim claim = {run, {.process = numbers[0]}};
    if (optimizer.name[0])
        claim = (nd_claim){optimizer, claim.owner, cJSON_IsTrue(nd_json_member(item, "temporary")),
                           run};
    claim.lapsed = cJSON_IsTrue(nd_json_member(item, "lapsed"));
    snprintf(claim.owner.id, sizeof claim.owner.id, "%s", text_of(item, "owner"));
    snprintf(claim.owner.host, sizeof claim.owner.host, "%s", text_of(item, "host"));
    snprintf(claim.instance.text, sizeof claim.instance.text, "%s", text_of(item, "instance"));
    return nd_claim_restore(&client->owners, &claim);
}

nd_status nd_snapshot_read_claims(nd_client *client, const char *text)
{
    nd_json json;
    nd_charge parsed = {&client->heap.records};
    nd_status st = nd_parse_json_text(text, &parsed, &json);
    const cJSON *claims = st.code ? NULL : nd_json_member(json.root, "claims");
    for (const cJSON *item = claims ? claims->child : NULL; item && !st.code; item = item->next)
        st = read_claim(client, item);
    nd_json_free(&json);
    nd_charge_refund(&parsed);
    return st;
}
