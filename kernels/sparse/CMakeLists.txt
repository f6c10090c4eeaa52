target_sources(nd_kernels PRIVATE cpu/largest.c cpu/sparse.c)
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda/sparse.cu)
endif()
