add_library(nd_core STATIC
  core/account.c core/attachments.c core/block.c core/buffers.c core/client.c core/holdings.c
  core/jobs.c core/log.c core/memory.c core/names.c core/queue.c core/registry.c core/slab.c
  core/tickets.c core/transfer.c core/usage.c core/usher.c)
target_link_libraries(nd_core PUBLIC nd_kernels)

add_library(nd_ops STATIC
  ops/argument.c ops/call.c ops/operand.c ops/scratch.c ops/store.c ops/table.c)
target_sources(nd_ops PRIVATE ops/fisher.c ops/minmax4.c ops/sparse.c ops/sparse_rows.c ops/vet.c)
target_sources(nd_ops PRIVATE ops/elementwise.c ops/statistics.c)
target_link_libraries(nd_ops PUBLIC nd_core nd_proto)
add_subdirectory(ops/int8)
add_subdirectory(ops/linalg)
add_subdirectory(ops/optim)
add_subdirectory(ops/products)
add_subdirectory(ops/prune)
add_subdirectory(ops/quant)
add_subdirectory(snapshots)

add_library(nd_access STATIC access/access.c access/config.c access/files.c)
target_link_libraries(nd_access PUBLIC nd_core nd_proto)

add_library(nd_http STATIC
  http/admission.c http/body.c http/guard.c http/headers.c http/listener.c http/preconditions.c
  http/reply.c http/request.c http/route_buffers.c http/route_clients.c http/route_jobs.c
  http/route_ops.c http/route_optimizers.c http/route_pruners.c http/route_service.c
  http/route_snapshots.c http/route_step.c http/routes.c http/server.c http/uri.c http/watchdog.c)
target_link_libraries(nd_http PUBLIC nd_access nd_ops nd_snapshots PkgConfig::MHD)

# Lets a source of nd_http compile a file in, with http/embed.h.
function(numd_embed source file)
  cmake_path(ABSOLUTE_PATH file)
  cmake_path(GET file PARENT_PATH folder)
  set_source_files_properties(${source} TARGET_DIRECTORY nd_http PROPERTIES
    OBJECT_DEPENDS ${file} COMPILE_DEFINITIONS "ND_EMBED_FOLDER=\"${folder}\"")
endfunction()

add_subdirectory(http/interop)
add_subdirectory(http/monitoring)

add_executable(numd fit.c main.c settings.c state_dir.c stop.c)
target_link_libraries(numd PRIVATE nd_http)
set_target_properties(numd PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
