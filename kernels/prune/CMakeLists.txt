target_sources(nd_kernels PRIVATE choose.c cpu.c inverse.c plan.c)
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda.cu)
endif()
