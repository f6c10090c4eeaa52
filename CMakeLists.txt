cmake_minimum_required(VERSION 3.22)
project(numd VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Daemon that keeps tensors on a GPU and computes on them for HTTP clients")

set(NUMD_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if a toolkit is found), ON or OFF")
set(NUMD_SANITIZE "" CACHE STRING "Sanitizers for the C code, such as address,undefined")
option(NUMD_TESTS "Build the tests and benchmarks (needs cmocka)" ON)
option(NUMD_FUZZ "Build the fuzz targets (needs clang)" OFF)
option(NUMD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)
pkg_check_modules(ARCHIVE REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(BSD REQUIRED libbsd) # only for the header sys/tree.h, so it is not linked
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson>=1.7.13) # cJSON_GetNumberValue
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.80) # CURLOPT_PREREQFUNCTION
pkg_check_modules(MHD REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.71) # enum MHD_Result
pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash>=0.8)
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET zlib)

add_subdirectory(common)
add_subdirectory(proto_json)
add_subdirectory(kernels)
add_subdirectory(server)
add_subdirectory(clients/c)
add_subdirectory(clients/c/examples)
add_subdirectory(clients/cli)

include(cmake/Install.cmake)
include(cmake/Package.cmake)

if(NUMD_TESTS)
  pkg_check_modules(CMOCKA IMPORTED_TARGET cmocka)
  if(CMOCKA_FOUND)
    enable_testing()
    add_subdirectory(tests)
  else()
    message(STATUS "numd: cmocka was not found, so the tests are left out")
  endif()
endif()
