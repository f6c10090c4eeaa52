# One library; each folder adds its sources to it.
add_library(nd_kernels STATIC)
target_link_libraries(nd_kernels PUBLIC nd_common Threads::Threads OpenMP::OpenMP_C
                                        PkgConfig::OPENBLAS)
if(NUMD_HAVE_CUDA)
  target_link_libraries(nd_kernels PUBLIC CUDA::cudart_static CUDA::cublas)
endif()

add_subdirectory(device)
add_subdirectory(layout)
add_subdirectory(cholesky)
add_subdirectory(quant)
add_subdirectory(optim)
add_subdirectory(sparse)
add_subdirectory(screen)
add_subdirectory(microadam)
add_subdirectory(mfac)
add_subdirectory(prune)
