target_sources(nd_kernels PRIVATE
  blocked.cu
  diagonal.cu
  factor_block.cu
  factor_small.cu
  product.cu
  routes.cu
  substitute.cu
  triangle.cu
  warm_up.cu)
