numd_benchmark(bench_optim SOURCES kernels.c LIBRARIES nd_kernels test_support)
