# Finds the toolkit and sets NUMD_HAVE_CUDA. The runtime is linked statically and the driver not
# at all, so the daemon still starts on a machine without one.
include(CheckLanguage)
include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)

set(oldest_cuda 12.0) # scripts/test-toolkit shows whether a version compiles the kernels.

# Sets cuda_version, or else sets cuda_obstacle to the reason why no CUDA code can be compiled.
function(numd_find_nvcc)
  if(CMAKE_CUDA_COMPILER)
    list(GET CMAKE_CUDA_COMPILER 0 nvcc)
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS options)
  else()
    # NVIDIA's installers leave nvcc off the PATH.
    find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
    if(nvcc)
      set(ENV{CUDACXX} ${nvcc})
    endif()
  endif()
  if(NOT nvcc)
    set(cuda_obstacle "nvcc was not found" PARENT_SCOPE)
    return()
  endif()

  # The version comes first, since an old nvcc would fail CMake's own check for an obscure reason.
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(cuda_obstacle "${nvcc} does not answer --version as nvcc does" PARENT_SCOPE)
    return()
  endif()
  set(version ${CMAKE_MATCH_1})
  if(version VERSION_LESS oldest_cuda)
    set(cuda_obstacle "${nvcc} is of CUDA ${version}, and numd needs ${oldest_cuda} or later"
        PARENT_SCOPE)
    return()
  endif()

  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # An earlier failure may have been mended since.
    check_language(CUDA)
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    set(cuda_obstacle "${nvcc} cannot compile a test program; the C++ compiler may be too new for it"
        PARENT_SCOPE)
  endif()
  set(cuda_version ${version} PARENT_SCOPE)
endfunction()

if(NUMD_CUDA)
  numd_find_nvcc()
else()
  set(cuda_obstacle "NUMD_CUDA is ${NUMD_CUDA}")
endif()

if(NOT cuda_obstacle)
  if("${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}" STREQUAL "")
    numd_default_architectures(${cuda_version} "${CMAKE_SYSTEM_PROCESSOR}" architectures)
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures" FORCE)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit)
  if(NOT TARGET CUDA::cublas)
    set(cuda_obstacle "the toolkit of ${CMAKE_CUDA_COMPILER} has no cuBLAS")
  endif()
endif()

if(NOT cuda_obstacle)
  set(NUMD_HAVE_CUDA ON)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall>")
  if(NUMD_WERROR)
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
  endif()
  add_compile_definitions(ND_HAVE_CUDA)
  message(STATUS "numd: building the CPU and CUDA back ends (${CMAKE_CUDA_ARCHITECTURES})")
elseif(NUMD_CUDA AND NOT NUMD_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "NUMD_CUDA is ${NUMD_CUDA}, but ${cuda_obstacle}")
else()
  set(NUMD_HAVE_CUDA OFF)
  message(STATUS "numd: building the CPU back end only, because ${cuda_obstacle}")
endif()
