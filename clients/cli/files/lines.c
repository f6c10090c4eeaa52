#include "clients/cli/files/lines.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

bool nd_span_starts_with(nd_span span, const char *prefix)
{
    const size_t length = strlen(prefix);
    return nd_span_length(span) >= length && !strncasecmp(span.start, prefix, length);
}

bool nd_span_is_one_of(nd_span span, const char *const *words)
{
    for (; *words; words++)
        if (strlen(*words) == nd_span_length(span) && nd_span_starts_with(span, *words))
            return true;
    return false;
}

/* The length of the blank that span starts with, or 0. */
static inline size_t blank_at(nd_span span)
{
    /* No-break, narrow no-break, thin, ideographic and zero-width spaces, and a stray BOM. */
    static const char *const wide[] = {"\u00a0", "\u202f", "\u2009", "\u3000", "\u200b", "\ufeff"};
    if (span.start == span.end) return 0;
    const unsigned char first = *span.start;
    if (first < 0x80) return first == ' ' || first == '\t' || first == '\f' || first == 0x1a;
    for (size_t i = 0; i < ND_COUNT(wide); i++)
        if (nd_span_starts_with(span, wide[i])) return strlen(wide[i]);
    return 0;
}

static nd_span skip_blanks(nd_span span, char separator)
{
    for (size_t length; (length = blank_at(span)) && (separator != '\t' || *span.start != '\t');)
        span.start += length;
    return span;
}

nd_span nd_span_trim(nd_span span)
{
    span = skip_blanks(span, ' ');
    if (span.start < span.end && isgraph((unsigned char)span.end[-1])) return span;
    for (size_t back = 1; back <= ND_MIN(nd_span_length(span), 3); back++) {
        if (blank_at((nd_span){span.end - back, span.end}) != back) continue;
        span.end -= back;
        back = 0;
    }
    return span;
}

bool nd_line_next(nd_span *rest, nd_line *line)
{
    if (rest->start == rest->end) return false;
    const size_t length = strcspn(rest->start, "\r\n");
    const char *at = rest->start + ND_MIN(length, nd_span_length(*rest));
    *line = (nd_line){{rest->start, at}, line->number + 1};
    if (at < rest->end && *at == '\r') at++;
    if (at < rest->end && *at == '\n') at++;
    rest->start = at;
    return true;
}

/* The closing quote of a field that opens with one, or NULL. A doubled quote is text. */
static const char *closing_quote(nd_span span)
{
    if (span.start == span.end || (*span.start != '"' && *span.start != '\'')) return NULL;
    for (const char *at = span.start + 1; at < span.end; at++) {
        if (*at != *span.start) continue;
        if (at + 1 == span.end || at[1] != *at) return at;
        at++;
    }
    return NULL;
}

/* Returns the first separator in span, which lies within a line, or else its end. */
static const char *find_separator(nd_span span, char separator)
{
    const size_t length =
        strcspn(span.start, separator == ' ' ? " \t\r\n" : (char[]){separator, '\r', '\n', 0});
    return span.start + ND_MIN(length, nd_span_length(span));
}

bool nd_field_next(nd_span *rest, char separator, nd_field *field)
{
    if (!rest->start) return false;
    const nd_span span = skip_blanks(*rest, separator);
    if (separator == ' ' && span.start == span.end) return false;

    const char *quote = closing_quote(span);
    const char *at = find_separator((nd_span){quote ? quote : span.start, span.end}, separator);
    field->text = nd_span_trim((nd_span){span.start, at});
    field->quoted = quote && quote + 1 == field->text.end;
    if (field->quoted) field->text = nd_span_trim((nd_span){span.start + 1, quote});
    *rest = at < span.end ? (nd_span){at + 1, span.end} : (nd_span){0};
    return true;
}
