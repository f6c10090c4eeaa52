numd_benchmark(bench_transport SOURCES latency.c main.c sockets.c throughput.c
               LIBRARIES libnumd test_support OpenMP::OpenMP_C Threads::Threads)
set_target_properties(bench_transport PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
add_dependencies(bench_transport numd)
