#include "server/http/routes.h"

const nd_route nd_openapi_routes[] = {{0}};
