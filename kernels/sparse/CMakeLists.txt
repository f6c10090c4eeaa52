target_sources(nd_kernels PRIVATE cpu/largest.c cpu/sparse.c)
