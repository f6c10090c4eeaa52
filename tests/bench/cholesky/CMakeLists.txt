if(NUMD_HAVE_CUDA)
  numd_benchmark(bench_cholesky SOURCES main.c measure.c peer.c plot.c matrices.cu
                 LIBRARIES nd_kernels CUDA::cusolver)
endif()
