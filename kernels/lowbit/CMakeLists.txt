target_sources(nd_kernels PRIVATE cpu.c)
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda/fused.cu cuda/linear.cu cuda/panels.cu cuda/plain.cu
                                    cuda/spmm.cu)
endif()
