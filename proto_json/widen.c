#include "proto_json/widen.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

size_t nd_unsigned_size(const char *name, const char *prefix)
{
    if (strncasecmp(name, prefix, strlen(prefix))) return 0;
    const char *bits = name + strlen(prefix);
    return !strcmp(bits, "16") ? 2 : !strcmp(bits, "32") ? 4 : !strcmp(bits, "64") ? 8 : 0;
}

nd_status nd_widen(size_t size, const void *from, size_t count, uint64_t first, void *to)
{
    for (size_t i = 0; size == 2 && i < count; i++)
        ((int32_t *)to)[i] = ((const uint16_t *)from)[i];
    for (size_t i = 0; size == 4 && i < count; i++)
        ((int64_t *)to)[i] = ((const uint32_t *)from)[i];
    for (size_t i = 0; size == 8 && i < count; i++) {
        const uint64_t value = ((const uint64_t *)from)[i];
        if (value > INT64_MAX)
            return nd_fail(ND_BAD_ARGUMENT,
                           "element %" PRIu64 " is %" PRIu64 ", but u64 is read as i64, which "
                           "cannot hold it",
                           first + i, value);
        ((int64_t *)to)[i] = (int64_t)value;
    }
    return nd_ok();
}
