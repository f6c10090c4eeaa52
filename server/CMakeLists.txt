# numd_layer(FOLDER LIBRARY...): the library nd_FOLDER, which may call only the libraries named.
function(numd_layer folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_library(nd_${folder} STATIC ${sources})
  target_link_libraries(nd_${folder} PUBLIC ${ARGN})
endfunction()

numd_layer(core nd_kernels)
target_include_directories(nd_core SYSTEM PUBLIC ${BSD_INCLUDE_DIRS})
numd_layer(engine nd_core nd_proto)
numd_layer(ops nd_engine)
numd_layer(optim nd_ops)
numd_layer(prune nd_ops)
numd_layer(access nd_core nd_proto)
numd_layer(snapshots nd_access nd_optim nd_prune PkgConfig::XXHASH)
numd_layer(runs nd_snapshots)
numd_layer(http nd_runs PkgConfig::MHD)

# These two compile a file in, with http/embed.h.
set(routes ${CMAKE_CURRENT_SOURCE_DIR}/http/routes)
set_source_files_properties(${routes}/openapi.c ${routes}/status.c PROPERTIES
  OBJECT_DEPENDS "${routes}/openapi.json;${routes}/status.html"
  COMPILE_DEFINITIONS "ND_EMBED_FOLDER=\"${routes}\"")

add_executable(numd fit.c main.c settings.c state_dir.c stop.c)
target_link_libraries(numd PRIVATE nd_http)
set_target_properties(numd PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
