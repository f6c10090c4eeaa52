/* Says who is calling, by the config that is in force. Thread-safe. */
#pragma once

#include "server/access/config.h"

typedef struct nd_access nd_access;

/* Reads the config at path, which is borrowed, and again at each SIGHUP; so a process has one at
 * the most. NULL is a daemon without a config, which only logs the signal: by default it would end
 * the process with nothing saved. */
nd_status nd_access_open(const char *path, nd_access **out);
/* Accepts NULL. */
void nd_access_close(nd_access *access);

/* Once this is true it stays so, since a config without tokens is then refused. */
bool nd_access_has_tokens(nd_access *access);

/* token and name are what the request sent, or NULL. Without tokens the name decides, and everyone
 * is an admin, since anyone can already act as any client. */
nd_status nd_access_identify(nd_access *access, const char *token, const char *name,
                             nd_caller *out);
nd_terms nd_access_terms(nd_access *access, const char *name);
