#include "server/snapshots/format.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

nd_file_name nd_snapshot_name(const char *client, const char *suffix)
{
    nd_file_name name;
    size_t length = 0;
    for (const char *c = client; *c; c++) {
        const bool capital = *c >= 'A' && *c <= 'Z';
        if (capital) name.text[length++] = '+';
        name.text[length++] = (char)(capital ? *c - 'A' + 'a' : *c);
    }
    snprintf(name.text + length, sizeof name.text - length, "%s", suffix);
    return name;
}

void nd_file_name_decode(const char *name, const char *stops, char label[ND_MAX_LABEL + 1])
{
    size_t length = 0;
    for (const char *c = name; !strchr(stops, *c) && length < ND_MAX_LABEL; c++) {
        const bool capital = c[0] == '+' && c[1] >= 'a' && c[1] <= 'z';
        c += capital;
        label[length++] = (char)(capital ? *c - 'a' + 'A' : *c);
    }
    label[length] = '\0';
}

bool nd_snapshot_owner(const char *name, const char *suffix, char client[ND_MAX_LABEL + 1])
{
    nd_file_name_decode(name, ".", client);
    return !nd_check_label(client, "client").code &&
           !strcmp(name, nd_snapshot_name(client, suffix).text);
}

nd_status nd_checksum_open(nd_checksum *checksum)
{
    *checksum = (nd_checksum){XXH3_createState()};
    if (!checksum->state) return nd_no_host_memory();
    XXH3_64bits_reset(checksum->state);
    return nd_ok();
}

void nd_checksum_add(nd_checksum *checksum, const char *bytes, size_t length)
{
    const uint64_t end_of_digits = ND_CHECKSUM_OFFSET + strlen(ND_BLANK_CHECKSUM);
    for (; length > 0 && checksum->length < end_of_digits; bytes++, length--)
        XXH3_64bits_update(checksum->state, checksum->length++ < ND_CHECKSUM_OFFSET ? bytes : "0",
                           1);
    XXH3_64bits_update(checksum->state, bytes, length);
    checksum->length += length;
}

nd_digits nd_checksum_digits(const nd_checksum *checksum)
{
    nd_digits digits;
    snprintf(digits.text, sizeof digits.text, "%016" PRIx64, XXH3_64bits_digest(checksum->state));
    return digits;
}

void nd_checksum_close(nd_checksum *checksum)
{
    XXH3_freeState(checksum->state);
}
