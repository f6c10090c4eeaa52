/* What the file behind --config says: each client's tokens, role and terms. */
#pragma once

#include "server/core/client.h"

#define ND_SHORTEST_TOKEN 16
#define ND_LONGEST_TOKEN 256

typedef enum {
    ND_TENANT,
    ND_MONITOR, /* has no buffers, and may only watch */
    ND_ADMIN,   /* a tenant that may also list and delete the others */
} nd_role;

typedef struct {
    char name[ND_MAX_LABEL + 1];
    nd_role role;
    nd_terms terms;
} nd_caller;

/* {0} is the config of a daemon that has none. */
typedef struct {
    nd_caller *callers;
    size_t caller_count;
    struct nd_token *tokens;
    size_t token_count;
} nd_config;

/* A failure is bad_argument, and its message holds nothing that could be a token. The caller ends
 * *out with nd_config_free, which is harmless after a failure. */
nd_status nd_config_parse(const void *bytes, size_t length, nd_config *out);
void nd_config_free(nd_config *config);

/* Both return NULL if there is no such client. Tokens are compared in constant time. */
const nd_caller *nd_config_bearer(const nd_config *config, const char *token);
const nd_caller *nd_config_named(const nd_config *config, const char *name);
