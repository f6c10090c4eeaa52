/* The table of all routes. */
#pragma once

#include "server/http/route.h"

/* Holds each resource's rows, and ends with NULL. */
extern const nd_route *const nd_routes[];
