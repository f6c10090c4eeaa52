#include "tests/support/rig.h"
#include "kernels/common/gemm.h"

nd_device *rig_device;
nd_stream *rig_stream;

int rig_start(void **state)
{
    (void)state;
    assert_ok(nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &rig_device));
    assert_ok(rig_device->open_stream(rig_device, &rig_stream));
    return 0;
}

int rig_start_with_cholesky(void **state)
{
    rig_start(state);
    assert_ok(nd_gemm_warm_up(rig_stream, ND_GEMM_SUBTRACT));
    assert_ok(nd_stream_wait(rig_stream));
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

void *device_filled(size_t bytes, uint8_t byte)
{
    void *memory = NULL;
    assert_ok(rig_device->alloc(rig_device, ND_MAX(bytes, 1), &memory));
    assert_ok(nd_stream_fill(rig_stream, memory, byte, bytes));
    return memory;
}

void device_free(void *memory)
{
    assert_ok(nd_stream_wait(rig_stream));
    rig_device->free(rig_device, memory);
}

double device_element(nd_dtype dtype, const void *memory, int64_t i)
{
    const size_t size = nd_dtype_size(dtype);
    double element = NAN;
    copy_and_wait(&element, (const char *)memory + i * size, size);
    return nd_load_real(dtype, &element, 0);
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
