target_sources(nd_http PRIVATE exposition.c route_metrics.c route_status.c trace.c)
numd_embed(route_status.c status.html)
