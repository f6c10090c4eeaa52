numd_test(device_cgroup SOURCES cgroup.c LIBRARIES nd_kernels)
target_link_options(device_cgroup PRIVATE LINKER:--wrap=nd_cgroup_read)
numd_test(device_gemm SOURCES gemm.c LIBRARIES test_rig)
