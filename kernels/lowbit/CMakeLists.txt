target_sources(nd_kernels PRIVATE cpu.c)
