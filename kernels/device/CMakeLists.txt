target_sources(nd_kernels PRIVATE cpu.c device.c team.c)
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda.c launch.cu)
endif()
