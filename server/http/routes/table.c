#include "server/http/routes/table.h"

const nd_route *const nd_routes[] = {
    nd_op_routes,        nd_program_routes, nd_step_routes,     nd_buffer_routes, nd_job_routes,
    nd_optimizer_routes, nd_pruner_routes,  nd_snapshot_routes, nd_client_routes, nd_service_routes,
    nd_inference_routes, nd_openapi_routes, nd_metrics_routes,  nd_status_routes, NULL};
