numd_test(unit_http SOURCES test_http.c LIBRARIES nd_http)
numd_test(unit_core SOURCES test_core.c LIBRARIES nd_core test_support)
numd_test(unit_snapshots SOURCES test_snapshots.c LIBRARIES nd_snapshots test_support)
