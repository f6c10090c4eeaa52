add_library(libnumd SHARED area.c buffers.c call.c call_request.c call_run.c client.c definition.c
                           download.c draft.c error.c exchange.c info.c matrices.c op_table.c
                           optimizer.c parallel.c program.c reply.c reply_sizes.c request.c runs.c
                           saving.c shortcuts.c slices.c staging.c state.c step.c stripes.c tensor.c
                           tensor_list.c upload.c)
target_include_directories(libnumd INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(libnumd PRIVATE nd_proto PkgConfig::CURL Threads::Threads)
# The SOVERSION changes only if a promise in numd.h is broken, whatever the project's version.
set_target_properties(libnumd PROPERTIES OUTPUT_NAME numd SOVERSION 1
                                         PUBLIC_HEADER ${CMAKE_CURRENT_SOURCE_DIR}/include/numd.h
                                         LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
