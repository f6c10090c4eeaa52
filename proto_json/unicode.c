#include "proto_json/unicode.h"

#include <string.h>

#define BYTE_ORDER_MARK 0xfeff

uint32_t nd_encoding_unit(nd_encoding encoding, const void *bytes)
{
    uint32_t unit = 0;
    for (size_t i = 0; i < encoding.unit; i++)
        unit =
            unit << 8 | ((const uint8_t *)bytes)[encoding.big_endian ? i : encoding.unit - 1 - i];
    return unit;
}

nd_encoding nd_encoding_detect(const void *head, size_t length)
{
    static const nd_encoding wide[] = {{4, false}, {4, true}, {2, false}, {2, true}};
    for (size_t i = 0; i < ND_COUNT(wide); i++) {
        nd_encoding encoding = wide[i];
        if (length < encoding.unit) continue;
        const uint32_t first = nd_encoding_unit(encoding, head);
        if (first == BYTE_ORDER_MARK) encoding.mark = encoding.unit;
        if (encoding.mark || (first > 0 && first < 0x80)) return encoding;
    }
    const bool marked = length >= 3 && !memcmp(head, "\xef\xbb\xbf", 3);
    return (nd_encoding){.unit = 1, .mark = marked ? 3 : 0};
}

static nd_status convert_utf16(const nd_text *from, nd_encoding encoding, nd_text *to)
{
    if (from->length % 2)
        return nd_fail(ND_BAD_REQUEST, "the JSON starts as UTF-16 but has an odd number of bytes");
    /* ASCII halves; the text grows only for what is wider. */
    if (!nd_text_reserve(to, from->length / 2 + 4)) return nd_no_host_memory();

    for (size_t at = encoding.mark; at < from->length; at += 2) {
        uint32_t point = nd_encoding_unit(encoding, from->data + at);
        if (nd_is_surrogate(point)) {
            at += 2;
            const uint32_t low =
                at < from->length ? nd_encoding_unit(encoding, from->data + at) : 0;
            point = nd_join_surrogates(point, low);
            if (!point)
                return nd_fail(ND_BAD_REQUEST,
                               "the JSON is not valid UTF-16: half a surrogate pair at byte %zu",
                               at - 2);
        }
        if (!nd_text_reserve(to, 4)) return nd_no_host_memory();
        to->length = (size_t)(nd_utf8_put(to->data + to->length, point) - to->data);
    }
    to->data[to->length] = '\0';
    return nd_ok();
}

nd_status nd_text_to_utf8(nd_text *text)
{
    const nd_encoding encoding = nd_encoding_detect(text->data, text->length);
    if (encoding.unit == 4)
        return nd_fail(ND_BAD_REQUEST, "the JSON is in UTF-32; save it as UTF-8 or UTF-16");
    if (encoding.unit == 2) {
        nd_text converted = {0};
        const nd_status st = convert_utf16(text, encoding, &converted);
        nd_text_free(text);
        *text = converted;
        return st;
    }
    if (encoding.mark) {
        text->length -= encoding.mark;
        memmove(text->data, text->data + encoding.mark, text->length + 1);
    }
    return nd_ok();
}
