#include "proto_json/unicode.h"

#include <errno.h>
#include <iconv.h>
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
    /* Two bytes become three at the most. Room that is not written takes no memory. */
    if (!nd_text_reserve(to, from->length / 2 * 3)) return nd_no_host_memory();
    iconv_t converter = iconv_open("UTF-8", encoding.big_endian ? "UTF-16BE" : "UTF-16LE");
    if ((intptr_t)converter == -1)
        return nd_fail(ND_UNAVAILABLE, "iconv cannot read UTF-16 here (%s); send UTF-8",
                       strerror(errno));
    char *in = from->data + encoding.mark, *out = to->data;
    size_t left = from->length - encoding.mark, room = to->capacity - 1;
    iconv(converter, &in, &left, &out, &room);
    iconv_close(converter);
    *out = '\0';
    to->length = (size_t)(out - to->data);
    if (!left) return nd_ok();
    return nd_fail(ND_BAD_REQUEST,
                   "the JSON is not valid UTF-16: half a surrogate pair at byte %zu",
                   from->length - left);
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
