#include "clients/cli/files/cell.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "proto_json/numeral.h"

/* Room for any double written out in full with %f. */
#define LONGEST_NUMBER 400

/* Rewrites a number in the one spelling that strtod takes. Nothing in it grows. */
typedef struct {
    nd_span rest;
    char *out;
} speller;

static bool take(speller *s, const char *token)
{
    if (s->rest.start == s->rest.end ||
        tolower((unsigned char)*s->rest.start) != (unsigned char)*token ||
        !nd_span_starts_with(s->rest, token))
        return false;
    s->rest.start += strlen(token);
    return true;
}

static size_t take_digits(speller *s)
{
    const char *first = s->rest.start;
    while (s->rest.start < s->rest.end && isdigit((unsigned char)*s->rest.start))
        *s->out++ = *s->rest.start++;
    return (size_t)(s->rest.start - first);
}

static void take_sign(speller *s)
{
    if (take(s, "-") || take(s, "\u2212") || take(s, "\u2013"))
        *s->out++ = '-';
    else
        take(s, "+");
}

static bool take_group_mark(speller *s, char decimal)
{
    return take(s, decimal == '.' ? "," : ".") || take(s, "'") || take(s, "\u2019") ||
           take(s, "\u00a0") || take(s, "\u202f");
}

static bool take_digits_and_fraction(speller *s, char decimal)
{
    const char *first = s->rest.start;
    const size_t whole = take_digits(s);
    if (whole >= 1 && whole <= 3 && *first != '0')
        while (take_group_mark(s, decimal))
            if (take_digits(s) != 3) return false;
    if (!take(s, decimal == '.' ? "." : ",")) return whole > 0;
    *s->out++ = '.';
    /* "1." is a number, but "1," is one that a list goes on from. */
    return take_digits(s) > 0 || (whole > 0 && decimal == '.');
}

static bool respell(nd_span text, char decimal, char out[LONGEST_NUMBER + 1])
{
    static const char *const words[] = {"nan", "inf", "infinity", NULL};
    if (nd_span_length(text) > LONGEST_NUMBER) return false;
    speller s = {text, out};
    take_sign(&s);
    if (s.rest.start < s.rest.end && isalpha((unsigned char)*s.rest.start)) {
        if (!nd_span_is_one_of(s.rest, words)) return false;
        memcpy(s.out, s.rest.start, 3);
        s.out[3] = '\0';
        return true;
    }
    if (!take_digits_and_fraction(&s, decimal)) return false;
    if (take(&s, "e") || take(&s, "d")) {
        *s.out++ = 'e';
        take_sign(&s);
        if (!take_digits(&s)) return false;
    }
    *s.out = '\0';
    return s.rest.start == s.rest.end;
}

/* Most cells are spelt as JSON spells a number, which has a much faster reader than strtod. JSON's
 * words, such as true, do not end in a digit. */
static bool is_numeral(nd_span text, char decimal)
{
    const size_t length = nd_span_length(text);
    return decimal == '.' && length > 0 && length <= LONGEST_NUMBER && nd_is_digit(text.end[-1]) &&
           nd_numeral_end(text.start) == text.end;
}

bool nd_cell_fits(nd_span text, char decimal)
{
    char plain[LONGEST_NUMBER + 1];
    return is_numeral(text, decimal) || respell(text, decimal, plain);
}

bool nd_cell_read(nd_span text, char decimal, double *out)
{
    if (is_numeral(text, decimal)) {
        nd_numeral numeral;
        nd_numeral_read(text.start, &numeral);
        return nd_numeral_real(&numeral, out);
    }
    char plain[LONGEST_NUMBER + 1];
    if (!respell(text, decimal, plain)) return false;
    *out = strtod(plain, NULL);
    return !isinf(*out) || strpbrk(plain, "iI");
}

bool nd_cell_is_number(nd_span text)
{
    return nd_cell_fits(text, '.') || nd_cell_fits(text, ',');
}

bool nd_cell_read_count(nd_span text, int64_t *out)
{
    if (nd_span_length(text) < 1 || nd_span_length(text) > 18) return false;
    *out = 0;
    for (const char *at = text.start; at < text.end; at++) {
        if (!isdigit((unsigned char)*at)) return false;
        *out = *out * 10 + (*at - '0');
    }
    return true;
}

/* 2024-01-31, 31.01.2024, 1/31/24 or 12:30, with whatever follows. */
static bool is_date_or_time(nd_span text)
{
    size_t marks = 0;
    for (const char *at = text.start + 1; at + 1 < text.end; at++) {
        if (!isdigit((unsigned char)at[-1]) || !isdigit((unsigned char)at[1])) continue;
        if (*at == ':' || *at == '-') return true;
        marks += *at == '/' || *at == '.';
    }
    return marks == 2 && nd_span_length(text) >= 6;
}

bool nd_cell_resembles_number(nd_span text)
{
    static const char *const gaps[] = {"na",    "n/a",    "null",    "none",  "-",
                                       "?",     "#n/a",   "#div/0!", "#ref!", "#name?",
                                       "#num!", "#null!", "#value!", NULL};
    static const char ornaments[] = "+-.,'()%$ \u20ac\u00a3\u00a5\u2212\u00a0/eE";
    if (nd_span_is_one_of(text, gaps) || nd_cell_is_number(text)) return true;
    bool digits = false;
    for (const char *at = text.start; at < text.end; at++) {
        if (isdigit((unsigned char)*at))
            digits = true;
        else if (!strchr(ornaments, *at) || (!digits && isalpha((unsigned char)*at)))
            return false;
    }
    return digits && !is_date_or_time(text);
}
