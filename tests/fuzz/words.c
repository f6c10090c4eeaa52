/* What is typed on one line: a request's target, a header's value, a scalar, a name, or the
 * daemon's flags. Whatever is taken is within its bounds, and reads the same once it is written
 * out. */
#include <inttypes.h>

#include "common/parse.h"
#include "server/engine/call.h"
#include "server/http/headers.h"
#include "server/http/uri.h"
#include "server/ops/table.h"
#include "server/optim/step_arguments.h"
#include "server/settings.h"
#include "tests/fuzz/fuzz.h"

static void escape(nd_text *out, char before, const char *text)
{
    if (before) nd_text_append(out, &before, 1);
    for (; *text; text++)
        nd_text_print(out, "%%%02x", (unsigned char)*text);
}

static void rewrite_uri(const nd_uri *uri)
{
    nd_text target = text_of("", 0);
    escape(&target, '\0', uri->path);
    for (size_t i = 0; i < uri->query_count; i++) {
        escape(&target, i ? '&' : '?', uri->query[i].key);
        escape(&target, '=', uri->query[i].value);
    }
    nd_uri again;
    REQUIRE_OK(nd_uri_parse(target.data, &again));
    REQUIRE(!strcmp(again.path, uri->path) && again.query_count == uri->query_count);
    for (size_t i = 0; i < uri->query_count; i++)
        REQUIRE(!strcmp(nd_uri_get(&again, uri->query[i].key), uri->query[i].value));
    nd_text_free(&target);
}

/* What a row takes as text, it takes as JSON too, and to mean the same. */
static void try_argument(const nd_argument *row, const char *text)
{
    nd_scalar value = {0}, again = {0};
    if (!accepted(nd_argument_from_text(row, text, &value))) return;
    if (row->kind == ND_ARGUMENT_REAL) REQUIRE(row->min <= value.real && value.real <= row->max);
    nd_text printed = {0}, reprinted = {0};
    nd_json json;
    nd_argument_print(row, &value, &printed);
    REQUIRE_OK(nd_parse_json_text(printed.data, NULL, &json));
    REQUIRE_OK(nd_argument_from_json(row, json.root, &again));
    nd_argument_print(row, &again, &reprinted);
    REQUIRE(same_text(&printed, &reprinted));
    nd_json_free(&json);
    nd_text_free(&printed);
    nd_text_free(&reprinted);
}

static void try_scalars(const char *text)
{
    static const char *const choices[] = {"full", "fast", NULL};
    for (nd_argument_kind kind = 0; kind <= ND_ARGUMENT_SHAPE; kind++)
        try_argument(&(nd_argument){"x", kind, .min = -1e300, .max = 1e300, choices}, text);

    uint64_t size, again;
    if (accepted(nd_parse_size(text, &size))) {
        char digits[24];
        snprintf(digits, sizeof digits, "%" PRIu64, size);
        REQUIRE_OK(nd_parse_size(digits, &again));
        REQUIRE(again == size);
    }
    if (accepted(nd_check_label(text, "client"))) REQUIRE(text[0] && !strpbrk(text, "./\"\\"));
    if (accepted(nd_check_buffer_name(text)))
        REQUIRE(text[0] != '/' && strlen(text) <= ND_MAX_BUFFER_NAME && !strstr(text, "/../"));
}

/* The query of a call of the op that the path names, or else of a step. */
static void try_query(const nd_uri *uri)
{
    const nd_op *op;
    nd_call call;
    nd_step_arguments step;
    const bool is_call = accepted(nd_op_find(uri->path, &op));
    if (is_call) nd_call_open(&call, op);
    nd_step_arguments_open(&step, NULL);
    for (const nd_query_item *item = uri->query; item < uri->query + uri->query_count; item++)
        accepted(is_call ? nd_call_set_text(&call, item->key, item->value)
                         : nd_step_set_text(&step, item->key, item->value));
    nd_step_arguments_close(&step);
    if (!is_call) return;
    accepted(nd_call_check(&call));
    nd_call_close(&call);
}

static void try_headers(const char *value, uint64_t size)
{
    nd_range range;
    if (accepted(nd_header_range(value, size, &range))) {
        REQUIRE(range.offset <= size && range.length <= size - range.offset);
        REQUIRE(range.partial ? range.length > 0 : range.length == size);
    }
    nd_format format;
    if (accepted(nd_format_from_accept(value, &format))) REQUIRE(format <= ND_FORMAT_RAW);
    format = nd_format_from_media_type(value);
    if (format) REQUIRE(strcasestr(value, nd_format_media_type(format)));
    if (nd_header_lists(value, "respond-async")) REQUIRE(strcasestr(value, "respond-async"));
    if (nd_header_matches(value, "\"1\"")) REQUIRE(strchr(value, '*') || strstr(value, "\"1\""));
}

static void try_flags(char *line)
{
    char *words[16] = {"numd"}, *rest;
    int count = 1;
    for (char *word = strtok_r(line, " ", &rest); word && count < (int)ND_COUNT(words) - 1;
         word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    nd_settings settings;
    if (accepted(nd_settings_read(count, words, &settings)))
        REQUIRE(settings.limits.max_body > 0 && settings.limits.max_dimensions <= ND_MAX_RANK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint64_t sizes[] = {0, 1, 100, INT64_MAX};
    uint64_t choices = hash_of(data, size);
    /* Copies of the exact length, so that reading past the end is caught. */
    char *line = strndup((const char *)data, size), *target = strndup((const char *)data, size);
    REQUIRE(line && target);
    nd_uri uri;
    if (accepted(nd_uri_parse(target, &uri))) {
        rewrite_uri(&uri);
        try_query(&uri);
    }
    try_scalars(line);
    try_headers(line, sizes[choose(&choices, ND_COUNT(sizes))]);
    try_flags(line);
    free(line);
    free(target);
    return 0;
}
