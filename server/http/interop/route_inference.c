#include <string.h>

#include "server/http/routes.h"

bool nd_is_inference_target(const char *target)
{
    return !strncmp(target, "/v2", 3) && strchr("/?", target[3]);
}

const nd_route nd_inference_routes[] = {{0}};
