foreach(name choose product)
  numd_test(prune_${name} SOURCES ${name}.c LIBRARIES test_rig)
endforeach()
