target_sources(nd_ops PRIVATE checks.c factorize.c ops.c singular.c triangle.c)
