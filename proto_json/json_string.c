/* The scanner's strings: escapes are undone and the UTF-8 is checked. */
#include <cjson/cJSON.h>
#include <string.h>

#include "proto_json/numeral.h"
#include "proto_json/scanner.h"
#include "proto_json/unicode.h"

enum { UNIT_ESCAPE_LENGTH = 6 };

/* The closing quote, or the end of the text. */
static const char *string_end(const char *at, const char *end)
{
    while (at < end && *at != '"')
        at += *at == '\\' && at + 1 < end ? 2 : 1;
    return at;
}

/* Reads \uXXXX. */
static bool read_unit(const char *at, uint32_t *unit)
{
    if (at[0] != '\\' || at[1] != 'u') return false;
    *unit = 0;
    for (int i = 2; i < UNIT_ESCAPE_LENGTH; i++) {
        const int letter = (at[i] | 0x20) - 'a';
        if (!nd_is_digit(at[i]) && (letter < 0 || letter > 5)) return false;
        *unit = *unit << 4 | (uint32_t)(nd_is_digit(at[i]) ? at[i] - '0' : letter + 10);
    }
    return true;
}

/* These two return the length of what they read, or 0 with *fault set. */

static size_t read_escape(const char *at, uint32_t *point, const char **fault)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = at[1] ? strchr(letters, at[1]) : NULL;
    if (letter) {
        *point = (uint32_t)meanings[letter - letters];
        return 2;
    }
    *fault = "a string has an invalid escape; write a backslash as \\\\";
    if (!read_unit(at, point)) return 0;
    *fault = "a string may not hold NUL";
    if (!nd_is_surrogate(*point)) return *point ? UNIT_ESCAPE_LENGTH : 0;

    *fault = "a string holds half a surrogate pair";
    uint32_t low;
    if (!read_unit(at + UNIT_ESCAPE_LENGTH, &low)) return 0;
    *point = nd_join_surrogates(*point, low);
    return *point ? 2 * UNIT_ESCAPE_LENGTH : 0;
}

static size_t read_character(const char *at, const char *end, uint32_t *point, const char **fault)
{
    if (*at == '\\') return read_escape(at, point, fault);
    *fault = "a string holds a raw control character; escape it, or add the missing quote";
    if ((unsigned char)*at < ' ') return 0;
    *fault = "a string is not valid UTF-8; save the text as UTF-8";
    return nd_utf8_next(at, (size_t)(end - at), point);
}

/* out has room: no character is longer than its spelling. */
static bool decode(nd_scanner *scanner, const char *end, char *out)
{
    for (const char *at = scanner->at + 1; at < end;) {
        /* Nearly all of a long string stands for itself. */
        if ((unsigned char)*at >= ' ' && (unsigned char)*at < 0x80 && *at != '\\') {
            *out++ = *at++;
            continue;
        }
        uint32_t point = 0;
        const char *fault = NULL;
        const size_t length = read_character(at, end, &point, &fault);
        if (!length) {
            nd_scanner_fail(scanner, at, nd_fail(ND_BAD_REQUEST, "%s", fault));
            return false;
        }
        out = nd_utf8_put(out, point);
        at += length;
    }
    *out = '\0';
    scanner->at = end + 1;
    return true;
}

char *nd_scanner_string(nd_scanner *scanner)
{
    const char *end = string_end(scanner->at + 1, scanner->end);
    if (end == scanner->end) {
        nd_scanner_fail(scanner, scanner->at,
                        nd_fail(ND_BAD_REQUEST, "this string has no closing quote"));
        return NULL;
    }
    char *string = cJSON_malloc((size_t)(end - scanner->at));
    if (!string) {
        scanner->status = nd_no_host_memory();
    } else if (!decode(scanner, end, string)) {
        cJSON_free(string);
        return NULL;
    }
    return string;
}
