add_library(clients_support STATIC support.c)
target_link_libraries(clients_support PUBLIC numctl_files test_support PkgConfig::CMOCKA
                      PkgConfig::CURL)

foreach(topic files market tables)
  numd_test(clients_${topic} SOURCES ${topic}.c LIBRARIES clients_support)
endforeach()
numd_test(clients_faults SOURCES faults.c LIBRARIES clients_support Threads::Threads)
numd_test(clients_buffers SOURCES buffers.c LIBRARIES clients_support NEEDS numd)
numd_test(clients_calls SOURCES calls.c LIBRARIES clients_support NEEDS numd)
numd_test(clients_large_calls SOURCES large_calls.c LIBRARIES clients_support NEEDS numd)
numd_test(clients_staging SOURCES staging.c LIBRARIES clients_support Threads::Threads NEEDS numd)
numd_test(clients_optimizers SOURCES optimizers.c LIBRARIES clients_support NEEDS numd)
numd_test(clients_numctl SOURCES numctl.c LIBRARIES clients_support NEEDS numd numctl)

foreach(topic buffers calls faults files large_calls market numctl optimizers staging tables)
  set_target_properties(clients_${topic} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
endforeach()
