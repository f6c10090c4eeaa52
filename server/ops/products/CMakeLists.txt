target_sources(nd_ops PRIVATE linear.c spmm.c)
