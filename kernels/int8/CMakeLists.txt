set(loops cpu/finish.c cpu/outliers.c cpu/quantize.c)
target_sources(nd_kernels PRIVATE ${loops} cpu/dots.c cpu/move.c cpu/product.c cpu/table.c
                                  cpu/vnni.c)
# The first lets choices vectorize, and changes no result.
set_source_files_properties(${loops} TARGET_DIRECTORY nd_kernels PROPERTIES
  COMPILE_OPTIONS "-fno-trapping-math;-ffp-contract=off")
if(NUMD_HAVE_CUDA)
  target_sources(nd_kernels PRIVATE
    cuda/finish.cu cuda/move.cu cuda/outliers.cu cuda/product.cu cuda/quantize.cu cuda/table.cu
    cuda/warm_up.cu)
endif()
