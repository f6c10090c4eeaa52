#include "common/utf8.h"

size_t nd_utf8_next(const char *text, size_t available, uint32_t *point)
{
    static const uint32_t smallest_of_length[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (available == 0) return 0;
    if (bytes[0] < 0x80) {
        *point = bytes[0];
        return 1;
    }
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8) return 0;
    const size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (length > available) return 0;

    uint32_t value = bytes[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return 0;
        value = value << 6 | (bytes[i] & 0x3f);
    }
    const bool surrogate = value >= 0xd800 && value < 0xe000;
    if (value < smallest_of_length[length] || value > 0x10ffff || surrogate) return 0;
    *point = value;
    return length;
}

char *nd_utf8_put(char *out, uint32_t point)
{
    static const uint8_t lead[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(lead[more] | point >> 6 * more);
    while (more--)
        *out++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return out;
}
