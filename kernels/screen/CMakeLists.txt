target_sources(nd_kernels PRIVATE cpu.c)
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda.cu)
endif()
