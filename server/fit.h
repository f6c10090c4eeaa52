/* Fits the limits to the machine and to the process. */
#pragma once

#include "kernels/device/device.h"
#include "server/core/limits.h"

/* Fills in the limits that the operator has left open or cannot set, and shares out the process's
 * descriptors so that no use of them can starve another. That may lower the limits on connections,
 * which is logged. Call it once the device and the sockets are open. */
nd_status nd_limits_fit(nd_limits *limits, const nd_device *device);
