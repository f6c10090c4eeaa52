target_sources(nd_kernels PRIVATE plan.c cpu/codec.c cpu/step.c)
# The first two let square roots and choices vectorize, and change no result.
set_source_files_properties(cpu/codec.c cpu/step.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
