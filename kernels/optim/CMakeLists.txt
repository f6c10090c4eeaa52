target_sources(nd_kernels PRIVATE algorithm.c plan.c cpu/passes.c cpu/step.c)
# The first two let square roots and choices vectorize, and change no result.
set_source_files_properties(cpu/passes.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
