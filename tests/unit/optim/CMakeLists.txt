add_library(optim_test_rig STATIC coding.c reference.c rig.c)
target_link_libraries(optim_test_rig PUBLIC test_rig)

foreach(name accuracy books faults known repeat tracking)
  numd_test(optim_${name} SOURCES ${name}.c LIBRARIES optim_test_rig)
endforeach()
