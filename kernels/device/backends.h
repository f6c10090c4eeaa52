/* What nd_device_open chooses between. */
#pragma once

#include "kernels/device/device.h"

nd_status nd_cpu_open(nd_device **out);
nd_status nd_cuda_open(int ordinal, nd_device **out);

/* The bytes that a device may hand out when its memory is the host's own. */
uint64_t nd_host_memory_for_device(void);
/* The cores that the process can keep busy. */
int nd_host_cores(void);
