add_library(test_support STATIC daemon.c environment.c)
target_link_libraries(test_support PUBLIC nd_common)
