target_sources(nd_kernels PRIVATE plan.c cpu/codec.c cpu/step.c)
# The first two let square roots and choices vectorize, and change no result.
set_source_files_properties(cpu/codec.c cpu/step.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
if(NUMD_HAVE_CUDA)
  set(exact cuda/choose.cu cuda/codec.cu cuda/error.cu)
  target_sources(nd_kernels PRIVATE ${exact} cuda/apply.cu cuda/step.cu)
  set_source_files_properties(${exact} TARGET_DIRECTORY nd_kernels PROPERTIES
    COMPILE_OPTIONS "--fmad=false")
  # A direction is then off by a few units in its last place, and takes no branch to work out.
  set_source_files_properties(cuda/apply.cu TARGET_DIRECTORY nd_kernels PROPERTIES
    COMPILE_OPTIONS "--fmad=false;--prec-div=false;--prec-sqrt=false")
endif()
