/* Prints the nodes of a parsed document again, so that a client can add to a user's JSON. */
#pragma once

#include "proto_json/json.h"

/* Starts a list's item, or with a key an object's member, after a comma if one is due. */
void nd_json_begin_value(nd_text *out, const char *key);
/* Prints the node as such an item or member. Numbers keep their spelling, which a double would lose
 * for an integer past 2^53. */
void nd_json_print(nd_text *out, const cJSON *node);
