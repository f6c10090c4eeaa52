add_library(cholesky_test_rig STATIC factor_check.c kinds.c reference.c rig.c)
target_link_libraries(cholesky_test_rig PUBLIC test_rig)

foreach(name accuracy crowd faults panels solve)
  numd_test(cholesky_${name} SOURCES ${name}.c LIBRARIES cholesky_test_rig)
endforeach()
if(NUMD_HAVE_CUDA)
  numd_test(cholesky_order SOURCES order.cu)
endif()
