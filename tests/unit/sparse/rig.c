#include "tests/unit/sparse/rig.h"

enum { POISON = 0xff, GUARD_BYTES = 256 };

nd_device *rig_device;
nd_stream *rig_stream;

int rig_start(void **state)
{
    (void)state;
    assert_ok(nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &rig_device));
    assert_ok(rig_device->open_stream(rig_device, &rig_stream));
    return 0;
}

int rig_stop(void **state)
{
    (void)state;
    rig_device->close_stream(rig_stream);
    rig_device->close(rig_device);
    return 0;
}

void *zeroed(int64_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory) abort();
    return memory;
}

void *device_filled(int64_t bytes, uint8_t byte)
{
    void *memory = NULL;
    assert_ok(rig_device->alloc(rig_device, bytes, &memory));
    assert_ok(nd_stream_fill(rig_stream, memory, byte, bytes));
    return memory;
}

void copy_and_wait(void *to, const void *from, size_t bytes)
{
    assert_ok(nd_stream_copy(rig_stream, to, from, bytes));
    assert_ok(nd_stream_wait(rig_stream));
}

int64_t huge_count_or_skip(int bytes_an_element)
{
    const int64_t count = ((int64_t)1 << 31) + 65;
    if (!test_on_cuda() || test_small() || rig_device->memory < (uint64_t)count * bytes_an_element)
        skip();
    return count;
}

static int64_t bytes_of(const array *a)
{
    return a->count * (int64_t)nd_dtype_size(a->dtype);
}

/* Under a sanitizer an array ends where its data does, so that stray reads are caught too. */
static int64_t extent(const array *a)
{
    return bytes_of(a) + (test_small() && a->count ? 0 : GUARD_BYTES);
}

array array_open(nd_dtype dtype, int64_t count)
{
    array a = {dtype, count};
    a.host = memset(zeroed(extent(&a), 1), POISON, extent(&a));
    a.device = device_filled(extent(&a), POISON);
    return a;
}

void array_close(array *a)
{
    assert_ok(nd_stream_wait(rig_stream));
    rig_device->free(rig_device, a->device);
    free(a->host);
}

void array_clear(array *a)
{
    memset(a->host, 0, bytes_of(a));
}

void *array_send(const array *a)
{
    copy_and_wait(a->device, a->host, bytes_of(a));
    return a->device;
}

void array_fetch(array *a)
{
    copy_and_wait(a->host, a->device, extent(a));
    for (int64_t i = bytes_of(a); i < extent(a); i++)
        assert_int_equal(((const uint8_t *)a->host)[i], POISON);
}

void assert_untouched(const array *a)
{
    void *fetched = zeroed(extent(a), 1);
    copy_and_wait(fetched, a->device, extent(a));
    assert_true(!memcmp(fetched, a->host, extent(a)));
    free(fetched);
}

void assert_same(const char *what, int64_t i, float found, float wanted)
{
    if (found != wanted && !(isnan(found) && isnan(wanted)))
        fail_msg("%s[%lld] is %.9g, not %.9g", what, (long long)i, found, wanted);
}

static double draw(filling kind, int64_t i, test_random *random)
{
    const double sign = random_below(random, 2) ? 1 : -1;
    switch (kind) {
    case NORMAL: return random_normal(random);
    case FEW_VALUES: return sign * (double)random_below(random, 4);
    case ZEROS: return sign * 0.0;
    case MOSTLY_ZEROS: return random_below(random, 300) ? sign * 0.0 : random_normal(random);
    case RISING: return 1 + (double)i / 1024;
    default: return sign * exp2(10 - 40 * random_uniform(random));
    }
}

void array_draw(array *a, filling kind, test_random *random)
{
    for (int64_t i = 0; i < a->count; i++)
        set(a, i, draw(kind, i, random));
}

typedef struct {
    float size;
    int index;
} contender;

static int by_index(const void *left, const void *right)
{
    return ((const contender *)left)->index - ((const contender *)right)->index;
}

static int by_size(const void *left, const void *right)
{
    const float a = ((const contender *)left)->size, b = ((const contender *)right)->size;
    if (!isnan(a) != !isnan(b)) return isnan(a) ? -1 : 1;
    return a > b ? -1 : a < b ? 1 : by_index(left, right);
}

void sort_out_largest(const float *values, int length, int kept, uint16_t *indices)
{
    contender *all = zeroed(length, sizeof *all);
    for (int i = 0; i < length; i++)
        all[i] = (contender){fabsf(values[i]), i};
    qsort(all, length, sizeof *all, by_size);
    qsort(all, kept, sizeof *all, by_index);
    for (int slot = 0; slot < kept; slot++)
        indices[slot] = (uint16_t)all[slot].index;
    free(all);
}
