#include "server/http/service.h"

nd_status nd_service_ready(const nd_service *service)
{
    nd_device *device = service->registry->memory.device;
    if (service->stopping) return nd_fail(ND_UNAVAILABLE, "the daemon is stopping");
    if (!device->healthy(device))
        return nd_fail(ND_UNAVAILABLE, "the GPU has faulted, and the daemon must be restarted");
    return nd_ok();
}
