target_sources(nd_kernels PRIVATE cpu.c fisher.c step.c window.c)
set_source_files_properties(cpu.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off")
