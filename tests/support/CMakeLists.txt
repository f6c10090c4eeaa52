add_library(test_support STATIC daemon.c environment.c)
target_link_libraries(test_support PUBLIC nd_common)

add_library(test_rig STATIC array.c rig.c)
target_link_libraries(test_rig PUBLIC nd_kernels test_support PkgConfig::CMOCKA)
