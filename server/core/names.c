#include "server/core/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "common/clock.h"
#include "common/text.h"

#define LABEL_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

nd_status nd_check_label(const char *label, const char *what)
{
    const size_t length = strspn(label, LABEL_CHARACTERS);
    if (length > 0 && length <= ND_MAX_LABEL && !label[length]) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the %s name \"%.80s\" is not 1 to %d letters, digits, _ or -",
                   what, label, ND_MAX_LABEL);
}

nd_status nd_check_run_name(const char *name)
{
    const size_t length = strspn(name, LABEL_CHARACTERS ".");
    if (length > strspn(name, ".") && length <= ND_MAX_LABEL && !name[length]) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT,
                   "the run name \"%.80s\" is not 1 to %d letters, digits, dots, _ or -, or is all "
                   "dots",
                   name, ND_MAX_LABEL);
}

nd_status nd_check_tag(const char *tag)
{
    const size_t length = strspn(tag, "abcdefghijklmnopqrstuvwxyz0123456789");
    if (length > 0 && length <= ND_MAX_TAG && !tag[length]) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the tag \"%.80s\" is not 1 to %d small letters or digits", tag,
                   ND_MAX_TAG);
}

const char *nd_text_fault(const char *text)
{
    const size_t length = strlen(text);
    for (size_t at = 0, size; at < length; at += size) {
        uint32_t point = (unsigned char)text[at];
        size = point < 0x80 ? 1 : nd_utf8_next(text + at, length - at, &point);
        if (size == 0) return "is not UTF-8";
        if (nd_is_control(point)) return "holds a control character";
    }
    return NULL;
}

static const char *buffer_name_fault(const char *name)
{
    const size_t length = strlen(name);
    if (length == 0 || length > ND_MAX_BUFFER_NAME) return "is not 1 to 255 bytes long";
    if (!strcmp(name, "__metadata__")) return "is reserved by safetensors";
    if (nd_text_fault(name)) return nd_text_fault(name);
    for (const char *part = name;; part++) {
        const size_t size = strcspn(part, "/");
        if (size <= 2 && strspn(part, ".") == size)
            return "has a part between slashes that is empty, \".\" or \"..\"";
        part += size;
        if (!*part) return NULL;
    }
}

nd_status nd_check_buffer_name(const char *name)
{
    const char *fault = buffer_name_fault(name);
    if (!fault) return nd_ok();
    return nd_fail(ND_BAD_ARGUMENT, "the buffer name \"%.255s\" %s", name, fault);
}

bool nd_same_secret(const char *a, const char *b, size_t length)
{
    unsigned char difference = 0;
    for (size_t i = 0; i < length; i++)
        difference |= (unsigned char)(a[i] ^ b[i]);
    /* The compiler must now work out every bit, and cannot stop at the first that is set. */
    const volatile unsigned char whole = difference;
    return whole == 0;
}

nd_id nd_id_new(void)
{
    /* An id is no secret, so the clock will do where the kernel refuses. */
    uint64_t bits;
    if (getrandom(&bits, sizeof bits, 0) != sizeof bits) bits = (uint64_t)(nd_now() * 1e9);
    nd_id id;
    snprintf(id.text, sizeof id.text, "%016" PRIx64, bits);
    return id;
}
