target_sources(nd_kernels PRIVATE blas.c cholesky.c factor.c inspect.c lanes.c probe.c product.c
                                  solve.c)
