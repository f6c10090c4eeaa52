add_library(api_harness STATIC
  harness/calls.c harness/http.c harness/matrices.c harness/read.c harness/reply.c
  harness/scratch.c harness/suite.c harness/tensor.c harness/wire.c harness/write.c)
target_link_libraries(api_harness
  PUBLIC test_support PkgConfig::CMOCKA PkgConfig::CJSON m
  PRIVATE PkgConfig::CURL)

foreach(topic buffers calls cholesky clients formats jobs json limits memory refusals service
              solves startup transfers)
  numd_test(api_${topic} SOURCES ${topic}.c LIBRARIES api_harness NEEDS numd)
endforeach()

if(NUMD_SANITIZE)
  # A sanitized daemon's memory use says nothing about the real one's.
  target_compile_definitions(api_json PRIVATE NUMD_SANITIZED)
endif()
