/* Reading and judging replies. */
#pragma once

#include "tests/api/harness/formats.h"

typedef struct {
    int status;       /* 0 if the connection ended instead */
    const char *head; /* the status line and the headers */
    api_body body; /* followed by a NUL; its type has no parameters, and is "" if there is none */
    const char *story; /* the request and the reply in brief, for a failure's message */
} api_reply;

/* For the transports. Copies neither head nor data. */
api_reply make_reply(const char *request, const char *head, const char *data, size_t length);

bool has_header(api_reply reply, const char *name);
const char *header(api_reply reply, const char *name);

/* A path such as "error.code" or "buffers.0.name"; "" is the whole reply. */
const cJSON *json_at(api_reply reply, const char *path);
bool has_json(api_reply reply, const char *path);
double number_at(api_reply reply, const char *path);
const char *string_at(api_reply reply, const char *path);

/* The one tensor of a 200 reply in any format. */
api_tensor tensor_of(api_reply reply);
/* A named tensor of a 200 reply in JSON or safetensors, and how many a safetensors reply has. */
api_tensor output(api_reply reply, const char *name);
size_t output_count(api_reply reply);

/* Gives the reply back, so that checks can be nested. */
api_reply assert_status(api_reply reply, int status);
api_reply assert_media(api_reply reply, const char *type);
void assert_header(api_reply reply, const char *name, const char *value);
void assert_contains(const char *whole, const char *part);

/* The reply has all that the single-quoted JSON has. Objects may have more keys, as the API lets
 * them; lists must be of equal length. */
#define assert_json(reply, ...) assert_json_holds(reply, json(__VA_ARGS__))
void assert_json_holds(api_reply reply, api_body wanted);

/* assert_refused(reply, code, words...): a well-formed error with that code, the status and headers
 * that go with it, and a message that has each of the words. */
#define assert_refused(reply, ...) assert_error(reply, WORDS(__VA_ARGS__))
void assert_error(api_reply reply, const char *const *code_and_words);

/* The request breaks HTTP's rules, and numd refuses it as bad_request. Newer releases of
 * libmicrohttpd refuse some of these first, with a page of their own. */
void assert_malformed(api_reply reply);
