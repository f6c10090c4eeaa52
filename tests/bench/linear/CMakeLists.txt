numd_benchmark(bench_linear SOURCES kernels.c LIBRARIES nd_kernels)
