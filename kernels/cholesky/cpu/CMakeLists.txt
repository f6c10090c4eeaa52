target_sources(nd_kernels PRIVATE blas.c cholesky.c factor.c lanes.c product.c solve.c)
