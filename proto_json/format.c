#include "proto_json/format.h"

#include <string.h>
#include <strings.h>

#include "proto_json/numeral.h"
#include "proto_json/scanner.h"
#include "proto_json/unicode.h"

static const char *const media_types[] = {
    [ND_FORMAT_NONE] = "*/*",
    [ND_FORMAT_JSON] = "application/json",
    [ND_FORMAT_NPY] = "application/x-npy",
    [ND_FORMAT_SAFETENSORS] = "application/x-safetensors",
    [ND_FORMAT_RAW] = "application/octet-stream",
};

enum { FORMAT_COUNT = ND_COUNT(media_types), FULL_QUALITY = 1000 };

const char *nd_format_media_type(nd_format format)
{
    return media_types[format];
}

static bool names_type(const char *text, const char *type)
{
    text = nd_skip_space(text);
    const size_t length = strcspn(text, ";, \t");
    return length == strlen(type) && !strncasecmp(text, type, length);
}

nd_format nd_format_from_media_type(const char *content_type)
{
    for (int format = ND_FORMAT_JSON; content_type && format < FORMAT_COUNT; format++) {
        if (names_type(content_type, media_types[format])) return (nd_format)format;
    }
    return ND_FORMAT_NONE;
}

/* In thousandths. Java sends ".2", so the first digit is optional. */
static int parse_quality(const char *at)
{
    at += *at == '0';
    if (*at != '.') return nd_is_digit(*at) ? FULL_QUALITY : 0;
    int quality = 0;
    for (int place = FULL_QUALITY / 10; place && nd_is_digit(*++at); place /= 10)
        quality += place * (*at - '0');
    return quality;
}

/* The q of the Accept entry that starts at `at`. */
static int entry_quality(const char *at)
{
    for (at += strcspn(at, ";,"); *at == ';'; at += strcspn(at, ";,")) {
        at = nd_skip_space(at + 1);
        if (!strncasecmp(at, "q=", 2)) return parse_quality(at + 2);
    }
    return FULL_QUALITY;
}

/* What an Accept header says. A wildcard is listed under NONE. */
typedef struct {
    nd_format best; /* of those it names */
    int quality[FORMAT_COUNT];
    bool listed[FORMAT_COUNT];
} preferences;

static preferences read_preferences(const char *accept)
{
    preferences wishes = {ND_FORMAT_NONE};
    for (const char *entry = accept; entry; entry = strchr(entry, ',')) {
        entry += *entry == ',';
        const nd_format format = nd_format_from_media_type(entry);
        if (!format && !names_type(entry, "*/*") && !names_type(entry, "application/*")) continue;
        const int quality = entry_quality(entry);
        if (format && quality > (wishes.best ? wishes.quality[wishes.best] : 0))
            wishes.best = format;
        wishes.quality[format] = ND_MAX(wishes.quality[format], quality);
        wishes.listed[format] = true;
    }
    return wishes;
}

nd_status nd_format_from_accept(const char *accept, nd_format *out)
{
    *out = ND_FORMAT_NONE;
    if (!accept || !*nd_skip_space(accept)) return nd_ok();
    const preferences wishes = read_preferences(accept);
    *out = wishes.best;
    if (wishes.best) return nd_ok();

    /* Any format that is listed has q=0. If one is, a wildcard no longer leaves all open. */
    bool excludes = false;
    nd_format allowed = ND_FORMAT_NONE;
    for (int format = FORMAT_COUNT - 1; format >= ND_FORMAT_JSON; format--) {
        excludes |= wishes.listed[format];
        if (!wishes.listed[format]) allowed = (nd_format)format;
    }
    if (allowed && wishes.quality[ND_FORMAT_NONE]) {
        *out = excludes ? allowed : ND_FORMAT_NONE;
        return nd_ok();
    }
    return nd_fail(ND_NOT_ACCEPTABLE, "Accept \"%.100s\" allows none of %s, %s, %s and %s", accept,
                   media_types[ND_FORMAT_JSON], media_types[ND_FORMAT_NPY],
                   media_types[ND_FORMAT_SAFETENSORS], media_types[ND_FORMAT_RAW]);
}

/* Text that starts as a value does. A single quote passes too, so that the parser can name it. */
static bool looks_like_json(const uint8_t *head, size_t length)
{
    const nd_encoding encoding = nd_encoding_detect(head, length);
    bool started = false;
    for (size_t at = encoding.mark; at + encoding.unit <= length; at += encoding.unit) {
        const uint32_t unit = nd_encoding_unit(encoding, head + at);
        if (unit <= ' ' && !nd_is_space((char)unit)) return false;
        if (unit <= ' ' || started) continue;
        if (unit >= 0x80 || !strchr("{[\"'-0123456789tfnNI", (int)unit)) return false;
        started = true;
    }
    return length > 0;
}

nd_format nd_format_sniff(const void *head, size_t length)
{
    const uint8_t *bytes = head;
    length = ND_MIN(length, ND_SNIFF_BYTES);
    if (length >= ND_NPY_MAGIC_BYTES && !memcmp(head, ND_NPY_MAGIC, ND_NPY_MAGIC_BYTES))
        return ND_FORMAT_NPY;
    /* A header's length has four zero bytes in a row, which text never has. */
    if (looks_like_json(bytes, length)) return ND_FORMAT_JSON;
    const bool opens_object =
        length > 8 && bytes[8] == '{' &&
        (length == 9 || bytes[9] == '"' || bytes[9] == '}' || nd_is_space((char)bytes[9]));
    return opens_object ? ND_FORMAT_SAFETENSORS : ND_FORMAT_NONE;
}
