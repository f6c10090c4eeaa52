/* A group's fixture: a stream of the CPU back end with its thread pool, and one without. */
#pragma once

#include "kernels/device/device.h"
#include "tests/support/check.h"

static nd_stream *pooled, *serial;

static int open_streams(void **state)
{
    (void)state;
    nd_device *device;
    assert_ok(nd_device_open(ND_BACKEND_CPU, 0, &device));
    assert_ok(device->open_stream(device, &pooled));
    assert_ok(nd_serial_cpu()->open_stream(nd_serial_cpu(), &serial));
    return 0;
}

static int close_streams(void **state)
{
    (void)state;
    nd_device *device = pooled->device;
    nd_serial_cpu()->close_stream(serial);
    device->close_stream(pooled);
    device->close(device);
    return 0;
}
