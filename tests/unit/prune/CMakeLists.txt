numd_test(prune_choose SOURCES choose.c LIBRARIES test_rig)
