add_executable(solve_batch solve_batch.c)
target_link_libraries(solve_batch PRIVATE libnumd m)
set_target_properties(solve_batch PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
