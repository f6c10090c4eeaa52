numd_test(int8_dots SOURCES dots.c LIBRARIES nd_kernels)
