add_subdirectory(cpu)
if(NUMD_HAVE_CUDA)
  add_subdirectory(cuda)
endif()
