add_library(api_harness STATIC
  harness/calls.c harness/guest.c harness/http.c harness/matrices.c harness/optimizers.c
  harness/read.c harness/reply.c harness/scratch.c harness/suite.c harness/tensor.c
  harness/wire.c harness/write.c)
target_link_libraries(api_harness
  PUBLIC test_support PkgConfig::CMOCKA PkgConfig::CJSON m
  PRIVATE PkgConfig::CURL)

foreach(topic buffers calls cholesky clients formats jobs json limits mapping memory optimizers
              preconditions refusals service solves startup states steps transfers whole_steps)
  numd_test(api_${topic} SOURCES ${topic}.c LIBRARIES api_harness NEEDS numd)
endforeach()

foreach(topic workers worker_faults)
  numd_test(api_${topic} SOURCES ${topic}.c harness/workers.c LIBRARIES api_harness NEEDS numd)
endforeach()

if(NUMD_SANITIZE)
  # A sanitized daemon's memory use says nothing about the real one's.
  target_compile_definitions(api_json PRIVATE NUMD_SANITIZED)
endif()

# The state files are compiled in, so that the build can be moved.
set(fixtures ${PROJECT_SOURCE_DIR}/tests/fixtures)
file(GLOB state_files ${fixtures}/format1/*.safetensors)
numd_test(api_old_states SOURCES old_states.c LIBRARIES api_harness NEEDS numd)
set_source_files_properties(old_states.c PROPERTIES COMPILE_DEFINITIONS "FIXTURES=\"${fixtures}\""
                                                    OBJECT_DEPENDS "${state_files}")
