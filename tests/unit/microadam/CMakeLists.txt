add_library(microadam_test_rig STATIC model.c reference.c)
target_link_libraries(microadam_test_rig PUBLIC sparse_test_rig)
target_compile_options(microadam_test_rig PRIVATE -ffp-contract=off)

foreach(name codec step)
  numd_test(microadam_${name} SOURCES ${name}.c LIBRARIES microadam_test_rig)
endforeach()
