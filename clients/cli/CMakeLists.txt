# Matrix and tensor files. libnumd hides its own copies of the last two.
add_library(numctl_files STATIC files/asides.c files/cell.c files/convert.c files/dialect.c
                                files/labels.c files/layout.c files/lines.c files/market.c
                                files/read.c files/row.c files/source.c files/table.c
                                files/write.c progress.c ../c/draft.c ../c/tensor_list.c)
target_link_libraries(numctl_files PUBLIC libnumd nd_proto
                                   PRIVATE PkgConfig::ARCHIVE PkgConfig::ZLIB)

add_executable(numctl buffers.c call.c linalg.c main.c operands.c optimizers.c options.c
                      program.c runs.c step.c system.c warnings.c)
add_subdirectory(checkpoint)
target_link_libraries(numctl PRIVATE numctl_files Threads::Threads)
# One search path serves the build and the installed program. CMake would otherwise pad the
# build's with empty entries, which stand for the working folder.
set_target_properties(numctl PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                        BUILD_WITH_INSTALL_RPATH ON
                                        INSTALL_RPATH "$ORIGIN;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
