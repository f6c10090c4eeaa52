#include "clients/c/op_table.h"

#include <string.h>

#include "clients/c/request.h"

static const cJSON *first_of(const cJSON *object, const char *list)
{
    const cJSON *items = cJSON_GetObjectItemCaseSensitive(object, list);
    return items ? items->child : NULL;
}

static const cJSON *find_named(const cJSON *object, const char *list, const char *wanted)
{
    for (const cJSON *item = first_of(object, list); item; item = item->next) {
        const char *name = nd_reply_string(item, "name");
        if (name && !strcmp(name, wanted)) return item;
    }
    return NULL;
}

numd_status nd_op_row(numd_client *client, const char *op, const cJSON **out)
{
    const numd_status status =
        client->ops.root ? NUMD_OK : nd_request_json(client, "/v1/ops", &client->ops);
    if (status) nd_json_free(&client->ops);
    *out = find_named(client->ops.root, "ops", op);
    return status;
}

const char *nd_op_first_input(const cJSON *row)
{
    return nd_reply_string(first_of(row, "inputs"), "name");
}

const char *nd_op_first_output(const cJSON *row)
{
    return nd_reply_string(first_of(row, "outputs"), "name");
}

const char *nd_op_input_matrices(const cJSON *row, const char *input)
{
    return nd_reply_string(find_named(row, "inputs", input), "matrices");
}

int64_t nd_op_max_sliced_order(const cJSON *row)
{
    const cJSON *item = cJSON_GetObjectItemCaseSensitive(row, "max_sliced_order");
    int64_t order;
    return item && !nd_json_integer(item, &order).code ? order : 0;
}
