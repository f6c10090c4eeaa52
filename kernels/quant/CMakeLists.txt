target_sources(nd_kernels PRIVATE book.c)
