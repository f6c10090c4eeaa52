/* A small daemon without HTTP, for the targets that need clients. */
#pragma once

#include "server/core/registry.h"
#include "tests/fuzz/fuzz.h"

/* It lasts as long as the process. */
static inline nd_registry *open_registry(void)
{
    static const nd_limits limits = {.memory = 4 * ND_MIB,
                                     .host_memory = 4 * ND_MIB,
                                     .max_buffers = 100,
                                     .max_clients = 2,
                                     .slab_descriptors = 8};
    nd_device *device;
    nd_registry *registry;
    REQUIRE_OK(nd_device_open(ND_BACKEND_CPU, 0, &device));
    REQUIRE_OK(nd_registry_open(device, &limits, &registry));
    return registry;
}
