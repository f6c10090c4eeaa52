target_sources(nd_kernels PRIVATE book.c cpu.c quant.c)
# The first lets choices vectorize, and changes no result.
set_source_files_properties(cpu.c TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-fno-trapping-math;-ffp-contract=off")
if(NUMD_HAVE_CUDA)
  set(exact cuda/decode.cu cuda/encode.cu cuda/nested.cu)
  target_sources(nd_kernels PRIVATE ${exact})
  set_source_files_properties(${exact} TARGET_DIRECTORY nd_kernels PROPERTIES
    COMPILE_OPTIONS "--fmad=false")
endif()
