foreach(name choose product)
  numd_test(prune_${name} SOURCES ${name}.c rig.c LIBRARIES nd_kernels test_support)
endforeach()
