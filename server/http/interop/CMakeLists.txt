target_sources(nd_http PRIVATE route_inference.c route_openapi.c)
numd_embed(route_openapi.c openapi.json)
