numd_test(device_cgroup SOURCES cgroup.c LIBRARIES nd_kernels)
target_link_options(device_cgroup PRIVATE LINKER:--wrap=nd_cgroup_read)

foreach(name cancel chunks gemm long_calls)
  numd_test(device_${name} SOURCES ${name}.c LIBRARIES test_rig)
endforeach()
numd_test(device_packed SOURCES packed.c LIBRARIES nd_kernels)
numd_test(device_product_routes SOURCES product_routes.c LIBRARIES nd_kernels)
