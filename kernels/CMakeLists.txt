# One library, of every source below this folder. CUDA code is in a folder or file named cuda*.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c *.cu)
if(NOT NUMD_HAVE_CUDA)
  list(FILTER sources EXCLUDE REGEX "/cuda")
endif()
set(hopper_sources ${sources})
list(FILTER hopper_sources INCLUDE REGEX "_sm90a\\.cu$")
list(FILTER sources EXCLUDE REGEX "_sm90a\\.cu$")
add_library(nd_kernels STATIC ${sources})
target_link_libraries(nd_kernels PUBLIC nd_common Threads::Threads OpenMP::OpenMP_C
                                        PkgConfig::OPENBLAS)
if(NUMD_HAVE_CUDA)
  target_link_libraries(nd_kernels PUBLIC CUDA::cudart_static CUDA::cublas ${CMAKE_DL_LIBS})

  # Hopper's own instructions exist in no other architecture, whichever ones the rest is built for.
  add_library(nd_kernels_sm90a OBJECT ${hopper_sources})
  set_target_properties(nd_kernels_sm90a PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(nd_kernels_sm90a PRIVATE -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(nd_kernels_sm90a PRIVATE nd_common)
  target_sources(nd_kernels PRIVATE $<TARGET_OBJECTS:nd_kernels_sm90a>)
endif()

# numd_options(OPTION FILE...)
function(numd_options option)
  set_property(SOURCE ${ARGN} APPEND PROPERTY COMPILE_OPTIONS ${option})
endfunction()

set(optimizer_loops optim/first_order/cpu/table.c optim/microadam/cpu/table.c)
set(coding_loops quant/cpu/table.c int8/cpu/finish.c int8/cpu/outliers.c int8/cpu/quantize.c)

# These let square roots and choices vectorize, and change no result.
numd_options(-fno-math-errno ${optimizer_loops})
numd_options(-fno-trapping-math ${optimizer_loops} ${coding_loops})

# Without fused multiply-adds, both back ends round alike.
numd_options(-ffp-contract=off ${optimizer_loops} ${coding_loops} optim/mfac/cpu/table.c)
numd_options(--fmad=false
  quant/cuda/decode.cu quant/cuda/encode.cu quant/cuda/table.cu optim/mfac/cuda/members.cu
  optim/microadam/cuda/apply.cu optim/microadam/cuda/choose.cu optim/microadam/cuda/error.cu
  optim/microadam/cuda/table.cu)

# A step's direction is then off by a few units in its last place, and takes no branch to work out.
numd_options("--prec-div=false;--prec-sqrt=false"
  optim/first_order/cuda/update.cu optim/microadam/cuda/apply.cu)
