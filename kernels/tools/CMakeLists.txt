target_sources(nd_kernels PRIVATE clipping.c cpu.c)
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda/elementwise.cu cuda/histogram.cu cuda/quantiles.cu)
endif()
