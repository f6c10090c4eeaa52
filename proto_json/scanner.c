#include "proto_json/scanner.h"

#include <inttypes.h>
#include <string.h>

#include "common/text.h"

static const struct {
    const char *start, *hint;
} slips[] = {
    {"'", "JSON takes double quotes, not single quotes"},
    {"\u201c", "JSON takes straight quotes, not curly ones"},
    {"\u00a0", "that is a no-break space"},
    {"\u2212", "write a minus as -"},
    {"True", "JSON spells it true"},
    {"False", "JSON spells it false"},
    {"None", "JSON spells it null"},
    {"nan", "write NaN"},
    {"inf", "write Infinity"},
    {"-inf", "write -Infinity"},
    {"...", "the text was shortened for display; send every value"},
    {"//", "JSON has no comments"},
    {"/*", "JSON has no comments"},
    {"#", "JSON has no comments"},
    {"(", "a list goes in square brackets"},
    {"@", "curl sends a file only with --data-binary @FILE"},
};

void nd_scanner_fail(nd_scanner *scanner, const char *at, nd_status st)
{
    size_t line = 1, column = 1;
    for (const char *c = scanner->start; c < at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xc0) != 0x80);
    }
    nd_status_locate(&st, "JSON line %zu, column %zu", line, column);
    scanner->status = st;
}

/* NUL at the start of the text. */
static char previous_token(const nd_scanner *scanner, const char *at)
{
    while (at > scanner->start && nd_is_space(at[-1]))
        at--;
    return at > scanner->start ? at[-1] : '\0';
}

static const char *hint_for(const nd_scanner *scanner, const char *at)
{
    for (size_t i = 0; i < ND_COUNT(slips); i++) {
        if (!strncmp(at, slips[i].start, strlen(slips[i].start))) return slips[i].hint;
    }
    const char previous = previous_token(scanner, at), lower = (char)(*at | 0x20);
    const bool starts_item = !previous || strchr("[{,:", previous);
    if (previous == ',' && (*at == ']' || *at == '}')) return "JSON allows no trailing comma";
    if (starts_item && previous != '{' && strspn(at, "+-.0123456789"))
        return "JSON numbers look like 0.5, -2 and 1e-3";
    if (starts_item && lower >= 'a' && lower <= 'z')
        return "keys and strings need double quotes, which a shell may have removed";
    return NULL;
}

/* The token at text: its first character, and the ASCII word or number that goes on from it. */
static int token_length(const char *text, size_t first)
{
    size_t length = first;
    if (strchr("[]{},:", *text)) return 1;
    while (length < 24 && text[length] > ' ' && text[length] < 0x7f &&
           !strchr("[]{},:", text[length]))
        length++;
    return (int)length;
}

static nd_status word_surprise(const nd_scanner *scanner, const char *at, const char *wanted)
{
    if (at == scanner->end)
        return nd_fail(ND_BAD_REQUEST, "the text ends where %s should be; it may be truncated",
                       wanted);
    uint32_t point = 0;
    const size_t first = nd_utf8_next(at, (size_t)(scanner->end - at), &point);
    if (!first)
        return nd_fail(ND_BAD_REQUEST, "byte 0x%02x is not valid UTF-8; save the text as UTF-8",
                       (unsigned char)*at);
    if (nd_is_control(point))
        return nd_fail(ND_BAD_REQUEST, "expected %s, found the control character U+%04" PRIX32,
                       wanted, point);
    const char *hint = hint_for(scanner, at);
    return nd_fail(ND_BAD_REQUEST, "expected %s, found `%.*s`%s%s", wanted, token_length(at, first),
                   at, hint ? "; " : "", hint ? hint : "");
}

void nd_scanner_expected(nd_scanner *scanner, const char *at, const char *wanted)
{
    nd_scanner_fail(scanner, at, word_surprise(scanner, at, wanted));
}

void nd_scanner_too_deep(nd_scanner *scanner, const char *at)
{
    nd_scanner_fail(scanner, at,
                    nd_fail(ND_TOO_LARGE, "lists and objects are nested more than %d deep",
                            scanner->max_depth));
}
