/* A reply that is streamed into a file. */
#pragma once

#include "clients/c/request.h"

/* Sends a request for a safetensors file, and replaces path with it once it is whole. */
numd_status nd_request_save(numd_client *client, nd_request request, const char *path);
