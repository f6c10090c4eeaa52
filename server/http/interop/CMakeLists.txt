target_sources(nd_http PRIVATE route_inference.c route_openapi.c)
