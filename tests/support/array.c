#include "tests/support/array.h"

enum { GUARD_BYTES = 4096 };

size_t array_bytes(const array *a)
{
    return a->count * nd_dtype_size(a->dtype);
}

/* Under a sanitizer an array ends where its data does, so that stray reads are caught too. */
static size_t guard_bytes(const array *a)
{
    return test_small() && a->count ? 0 : GUARD_BYTES;
}

nd_status array_reserve(nd_stream *stream, array *a)
{
    const size_t bytes = array_bytes(a) + guard_bytes(a);
    const nd_status st =
        (a->pinned ? rig_device->alloc_pinned : rig_device->alloc)(rig_device, bytes, &a->device);
    return st.code ? st : nd_stream_fill(stream, a->device, a->poison, bytes);
}

nd_status array_check_guard(nd_stream *stream, const array *a)
{
    if (!a->device) return nd_ok();
    const size_t length = guard_bytes(a);
    uint8_t guard[GUARD_BYTES] = {0};
    nd_status st = nd_stream_copy(stream, guard, (char *)a->device + array_bytes(a), length);
    if (!st.code) st = nd_stream_wait(stream);
    for (size_t i = 0; i < length && !st.code; i++)
        if (guard[i] != a->poison)
            st = nd_fail(ND_INTERNAL, "byte %zu past the end was written", i);
    return st;
}

static array open_both(nd_dtype dtype, int64_t count, bool pinned)
{
    array a = {dtype, count, pinned, NAN_BYTE};
    a.host = memset(zeroed(count, nd_dtype_size(dtype)), NAN_BYTE, array_bytes(&a));
    assert_ok(array_reserve(rig_stream, &a));
    assert_ok(nd_stream_wait(rig_stream));
    return a;
}

array array_open(nd_dtype dtype, int64_t count)
{
    return open_both(dtype, count, false);
}

array array_or_none(nd_dtype dtype, int64_t count, bool pinned)
{
    return count ? open_both(dtype, count, pinned) : (array){dtype};
}

void array_close(array *a)
{
    if (a->device) (a->pinned ? rig_device->free_pinned : rig_device->free)(rig_device, a->device);
    free(a->host);
}

void array_clear(array *a)
{
    if (a->host) memset(a->host, 0, array_bytes(a));
}

void *array_send(const array *a)
{
    copy_and_wait(a->device, a->host, array_bytes(a));
    return a->device;
}

void array_fetch(array *a)
{
    copy_and_wait(a->host, a->device, array_bytes(a));
    assert_ok(array_check_guard(rig_stream, a));
}

void assert_untouched(const array *a)
{
    if (!a->host) return;
    array fetched = *a;
    fetched.host = zeroed(a->count, nd_dtype_size(a->dtype));
    array_fetch(&fetched);
    assert_true(!memcmp(fetched.host, a->host, array_bytes(a)));
    free(fetched.host);
}

uint64_t array_digest(uint64_t digest, const array *a)
{
    const uint8_t *bytes = a->host;
    for (size_t i = 0, length = array_bytes(a); i < length; i++)
        digest = (digest ^ bytes[i]) * 0x100000001b3; /* the step of FNV-1a */
    return digest;
}
