#include "tests/unit/prune/rig.h"

#include "kernels/cholesky/cholesky.h"
#include "tests/support/environment.h"

int rig_open(void **state)
{
    nd_device *device;
    nd_stream *stream;
    assert_ok(nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &device));
    assert_ok(device->open_stream(device, &stream));
    assert_ok(nd_cholesky_for(device)->prepare(stream));
    *state = stream;
    return 0;
}

int rig_close(void **state)
{
    nd_stream *stream = *state;
    nd_device *device = stream->device;
    device->close_stream(stream);
    device->close(device);
    return 0;
}

void *rig_array(nd_stream *stream, const void *host, size_t bytes)
{
    void *array;
    assert_ok(stream->device->alloc(stream->device, ND_MAX(bytes, 1), &array));
    if (host) rig_copy(stream, array, host, bytes);
    return array;
}

void rig_free(nd_stream *stream, void *array)
{
    assert_ok(nd_stream_wait(stream));
    stream->device->free(stream->device, array);
}

void rig_copy(nd_stream *stream, void *dst, const void *src, size_t bytes)
{
    assert_ok(nd_stream_copy(stream, dst, src, bytes));
    assert_ok(nd_stream_wait(stream));
}
