#include "server/core/claim_key.h"

#include <stdio.h>
#include <string.h>

nd_key nd_optimizer_key(const char *name, int worker)
{
    nd_key key = {ND_OPTIMIZER_KEY, .member = worker};
    snprintf(key.name, sizeof key.name, "%s", name);
    return key;
}

nd_key nd_run_key(const char *name, int rank)
{
    nd_key key = nd_optimizer_key(name, rank);
    key.kind = ND_RUN_KEY;
    return key;
}

bool nd_keys_overlap(const nd_key *a, const nd_key *b)
{
    return a->kind == b->kind && !strcmp(a->name, b->name) &&
           (a->member == b->member || a->member == ND_ALONE || b->member == ND_ALONE);
}

nd_key_label nd_key_show(const nd_key *key)
{
    nd_key_label label;
    if (key->member == ND_ALONE)
        snprintf(label.text, sizeof label.text, "%s", key->name);
    else
        snprintf(label.text, sizeof label.text, "%s@%d", key->name, key->member);
    return label;
}

nd_buffer_prefix nd_key_prefix(const nd_key *key)
{
    nd_buffer_prefix prefix;
    if (key->kind == ND_RUN_KEY)
        snprintf(prefix.text, sizeof prefix.text, ND_RUN_BUFFERS "%s/", nd_key_show(key).text);
    else
        snprintf(prefix.text, sizeof prefix.text, ND_OPTIMIZER_BUFFERS "%s/", key->name);
    return prefix;
}
