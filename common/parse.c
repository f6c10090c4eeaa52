#include "common/parse.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

nd_status nd_parse_bool(const char *text, bool *out)
{
    static const char *const words[] = {"false", "true", "0", "1", "no", "yes", "off", "on"};
    for (size_t i = 0; i < ND_COUNT(words); i++) {
        if (strcasecmp(text, words[i])) continue;
        *out = i % 2;
        return nd_ok();
    }
    return nd_fail(ND_BAD_ARGUMENT, "\"%.60s\" is neither true nor false", text);
}

nd_status nd_parse_integer(const char *text, int64_t *out)
{
    char *end;
    errno = 0;
    const long long value = strtoll(text, &end, 10);
    if (end == text || *end || isspace((unsigned char)*text))
        return nd_fail(ND_BAD_ARGUMENT, "\"%.60s\" is not a whole number", text);
    if (errno) return nd_fail(ND_BAD_ARGUMENT, "%.60s does not fit in 64 bits", text);
    *out = value;
    return nd_ok();
}

nd_status nd_parse_real(const char *text, double *out)
{
    char *end;
    const double value = strtod(text, &end);
    if (end == text || *end || text[strspn(text, "0123456789+-.eE")] || !isfinite(value))
        return nd_fail(ND_BAD_ARGUMENT, "\"%.60s\" is not a finite number", text);
    *out = value;
    return nd_ok();
}

/* The bytes in one unit, or 0 if it is none. */
static double unit_bytes(const char *unit)
{
    static const char prefixes[] = "KMGT";
    if (!*unit || !strcasecmp(unit, "B")) return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)*unit));
    if (!prefix) return 0;
    const double power = (double)(prefix - prefixes + 1);
    const char *rest = unit + 1;
    if (!strcasecmp(rest, "B")) return pow(1000, power);
    return !*rest || !strcasecmp(rest, "i") || !strcasecmp(rest, "iB") ? pow(1024, power) : 0;
}

nd_status nd_parse_size(const char *text, uint64_t *out)
{
    char *end;
    const double number = strtod(text, &end);
    const double unit = unit_bytes(end + (*end == ' '));
    if (end == text || end != text + strspn(text, "0123456789.") || unit == 0)
        return nd_fail(ND_BAD_ARGUMENT, "\"%.60s\" is not a size like 4096, 512MiB or 8GB", text);
    if (number * unit > 0x1p62) return nd_fail(ND_BAD_ARGUMENT, "%.60s is too large", text);
    *out = (uint64_t)round(number * unit);
    return nd_ok();
}

nd_size_text nd_size_show(uint64_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    nd_size_text shown;
    snprintf(shown.text, sizeof shown.text, "%.4g %s", amount, units[unit]);
    return shown;
}
