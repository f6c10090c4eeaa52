#include "common/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool nd_text_reserve(nd_text *text, size_t extra)
{
    if (text->failed) return false;
    if (extra < text->capacity - text->length) return true;

    char *grown = NULL;
    const size_t capacity = ND_MAX(text->length + extra + 1, ND_MAX(2 * text->capacity, 256));
    if (extra < SIZE_MAX / 4) grown = realloc(text->data, capacity);
    if (!grown) {
        text->failed = true;
        return false;
    }
    grown[text->length] = '\0';
    text->data = grown;
    text->capacity = capacity;
    return true;
}

void nd_text_append(nd_text *text, const void *bytes, size_t length)
{
    if (!nd_text_reserve(text, length)) return;
    if (length) memcpy(text->data + text->length, bytes, length);
    text->length += length;
    text->data[text->length] = '\0';
}

static void print_values(nd_text *text, const char *format, va_list values)
{
    for (size_t needed = 64; nd_text_reserve(text, needed);) {
        const size_t room = text->capacity - text->length;
        va_list copy;
        va_copy(copy, values);
        needed = (size_t)vsnprintf(text->data + text->length, room, format, copy);
        va_end(copy);
        if (needed < room) {
            text->length += needed;
            return;
        }
    }
}

void nd_text_print(nd_text *text, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    print_values(text, format, values);
    va_end(values);
}

static void separate(nd_text *text)
{
    /* No JSON value ends in one of these, since a string ends in its quote. */
    if (text->length && !strchr("[{ ", text->data[text->length - 1])) nd_text_append(text, ", ", 2);
}

void nd_text_item(nd_text *text, const char *format, ...)
{
    separate(text);
    va_list values;
    va_start(values, format);
    print_values(text, format, values);
    va_end(values);
}

void nd_text_string(nd_text *text, const char *string)
{
    separate(text);
    nd_text_quote(text, string);
}

void nd_text_member(nd_text *text, const char *key, const char *string)
{
    if (!string) return;
    nd_text_item(text, "\"%s\": ", key);
    nd_text_quote(text, string);
}

void nd_text_quote(nd_text *text, const char *string)
{
    nd_text_append(text, "\"", 1);
    for (const char *c = string; *c; c++) {
        if (*c == '"' || *c == '\\')
            nd_text_append(text, (char[]){'\\', *c}, 2);
        else if ((unsigned char)*c < 0x20)
            nd_text_print(text, "\\u%04x", (unsigned)*c);
        else
            nd_text_append(text, c, 1);
    }
    nd_text_append(text, "\"", 1);
}

nd_status nd_text_status(const nd_text *text)
{
    return text->failed ? nd_no_host_memory() : nd_ok();
}

void nd_text_free(nd_text *text)
{
    free(text->data);
    *text = (nd_text){0};
}

/* Levenshtein's, ignoring case, over the first LONGEST bytes of each. */
static size_t edit_distance(const char *a, const char *b)
{
    enum { LONGEST = 64 };
    const size_t a_length = strnlen(a, LONGEST), b_length = strnlen(b, LONGEST);
    size_t row[LONGEST + 1];
    for (size_t j = 0; j <= LONGEST; j++)
        row[j] = j;
    for (size_t i = 0; i < a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b_length; j++) {
            const bool same = tolower((unsigned char)a[i]) == tolower((unsigned char)b[j]);
            const size_t replace = diagonal + !same, skip = ND_MIN(row[j], row[j + 1]) + 1;
            diagonal = row[j + 1];
            row[j + 1] = ND_MIN(replace, skip);
        }
    }
    return row[b_length];
}

/* These flags are spelled alike, but whoever mended the one into the other would get the opposite
 * of what they meant. */
static bool are_opposites(const char *wanted, const char *name)
{
    static const char *const pairs[][2] = {{"lower", "upper"}, {"minimize", "maximize"}};
    for (size_t i = 0; i < ND_COUNT(pairs); i++)
        if (!strcasecmp(wanted, pairs[i][0]) && !strcmp(name, pairs[i][1])) return true;
    return false;
}

void nd_nearest_offer(nd_nearest *nearest, const char *name)
{
    const char *wanted = nearest->wanted;
    const size_t distance = are_opposites(wanted, name) ? 0 : edit_distance(wanted, name);
    if (nearest->best && distance >= nearest->distance) return;
    nearest->best = name;
    nearest->distance = distance;
}

nd_status nd_nearest_refuse(const nd_nearest *nearest, nd_code code, const char *what)
{
    if (!nearest->best)
        return nd_fail(code, "unknown %s \"%.100s\"; none is valid here", what, nearest->wanted);
    if (are_opposites(nearest->wanted, nearest->best))
        return nd_fail(code, "unknown %s \"%s\"; for %s=true, say %s=false", what, nearest->wanted,
                       nearest->wanted, nearest->best);
    return nd_fail(code, "unknown %s \"%.100s\"; the nearest valid one is \"%s\"", what,
                   nearest->wanted, nearest->best);
}

nd_status nd_check_listed(const char *name, const char *const *valid, const char *what)
{
    nd_nearest nearest = {.wanted = name};
    for (size_t i = 0; valid[i]; i++)
        if (!strcmp(name, valid[i])) return nd_ok();
    for (size_t i = 0; valid[i]; i++)
        nd_nearest_offer(&nearest, valid[i]);
    return nd_nearest_refuse(&nearest, ND_BAD_REQUEST, what);
}
