add_library(optim_test_rig STATIC coding.c reference.c rig.c)
target_link_libraries(optim_test_rig PUBLIC nd_kernels test_support PkgConfig::CMOCKA)

foreach(name accuracy books faults known repeat tracking)
  numd_test(optim_${name} SOURCES ${name}.c LIBRARIES optim_test_rig)
endforeach()
