target_sources(nd_kernels PRIVATE algorithm.c plan.c cpu/average.c cpu/passes.c cpu/step.c)
# The first two let square roots and choices vectorize, and change no result.
set_source_files_properties(cpu/passes.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE cuda/average.cu cuda/measure.cu cuda/step.cu cuda/update.cu)
  # A direction is then off by a few units in its last place, and takes no branch to work out.
  set_source_files_properties(cuda/update.cu TARGET_DIRECTORY nd_kernels PROPERTIES
    COMPILE_OPTIONS "--prec-div=false;--prec-sqrt=false")
endif()
