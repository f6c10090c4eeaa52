add_library(sparse_test_rig STATIC rig.c)
target_link_libraries(sparse_test_rig PUBLIC test_rig)

numd_test(sparse_rows SOURCES rows.c LIBRARIES sparse_test_rig)
