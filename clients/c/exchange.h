/* A request that may carry tensors each way, as a call and a step do. */
#pragma once

#include "clients/c/request.h"
#include "clients/c/tensor_list.h"

/* Sends body, which is in the request's content_type; for NULL, an empty JSON object. With outputs
 * the reply is safetensors: they get its tensors, and the request's json its other results.
 * Without them it is JSON. Frees the request's target. */
numd_status nd_exchange(numd_client *client, nd_request request, nd_encoder *body,
                        nd_tensor_list *outputs);
