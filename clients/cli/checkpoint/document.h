/* JSON that is edited and written back. Numbers keep their spelling: each number, and each list of
 * them, is a raw node, so that 2^53 + 1, 1.0 and Infinity come out as they went in.
 * The caller ends a document with cJSON_Delete. Messages do not name the file. */
#pragma once

#include <errno.h>
#include <string.h>

#include "proto_json/json.h"

#define nd_system_failure() nd_fail(ND_INTERNAL, "%s", strerror(errno))

/* The text must hold an object. After a failure *out is NULL. */
nd_status nd_document_parse(const char *text, size_t length, cJSON **out);
/* *out is NULL after a failure, and also if there is no such file, which is none. */
nd_status nd_document_read(const char *path, cJSON **out);
/* The file is replaced in one step, or not at all. */
nd_status nd_document_write(const char *path, const cJSON *document);
/* Appends it on one line. */
nd_status nd_document_print(const cJSON *document, nd_text *out);

/* NULL if the key is missing or null, or if object is NULL. */
cJSON *nd_member(const cJSON *object, const char *key);
/* Adds or replaces a member. Takes over value, which is NULL if there was no memory for it. */
nd_status nd_member_set(cJSON *object, const char *key, cJSON *value);
