add_library(mfac_test_rig STATIC reference.c rig.c)
target_link_libraries(mfac_test_rig PUBLIC test_rig)

foreach(name accuracy faults fisher offsets)
  numd_test(mfac_${name} SOURCES ${name}.c LIBRARIES mfac_test_rig)
endforeach()
