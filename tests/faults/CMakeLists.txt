# numd-faulty: the daemon's own sources and libraries, with hooks. tests/python/faults drives it.
get_target_property(daemon_sources numd SOURCES)
get_target_property(daemon_libraries numd LINK_LIBRARIES)
list(TRANSFORM daemon_sources PREPEND ${PROJECT_SOURCE_DIR}/server/)
add_executable(numd-faulty ${daemon_sources} control.c countdown.c device.c host.c waits.c)
set_target_properties(numd-faulty PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(NUMD_HAVE_CUDA)
  target_sources(numd-faulty PRIVATE card.c nowhere.cu)
  target_link_options(numd-faulty PRIVATE
    LINKER:--wrap=cudaDeviceGetAttribute,--wrap=cudaMemPoolCreate,--wrap=cudaFreeAsync
    LINKER:--wrap=cudaStreamCreateWithFlags,--wrap=dlsym)
  target_compile_definitions(numd-faulty PRIVATE FAULTS_HAVE_CARD)
  # Ahead of the static runtime, whose own calls would pass through the hooks.
  target_link_libraries(numd-faulty PRIVATE CUDA::cudart)
endif()
target_link_libraries(numd-faulty PRIVATE ${daemon_libraries})

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS host.c)
file(STRINGS host.c wrapped REGEX "^HOOK")
list(TRANSFORM wrapped REPLACE "^HOOK.([A-Za-z0-9_]+).*" "\\1")
list(APPEND wrapped nd_device_open nd_memory_take_bounce nd_memory_give_bounce
                    nd_memory_take_cell nd_cpu_memory_alloc nd_route_find)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(numd-faulty PRIVATE ${wrapped})
