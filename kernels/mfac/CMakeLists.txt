target_sources(nd_kernels PRIVATE cpu.c fisher.c step.c window.c)
set_source_files_properties(cpu.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off")
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda/dense.cu cuda/members.cu cuda/passes.cu cuda/sparse.cu)
  set_source_files_properties(cuda/members.cu TARGET_DIRECTORY nd_kernels PROPERTIES
    COMPILE_OPTIONS "--fmad=false")
endif()
