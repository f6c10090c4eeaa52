target_sources(nd_kernels PRIVATE
  blocked.cu
  diagonal.cu
  factor_block.cu
  factor_small.cu
  inspect.cu
  packed_product.cu
  probe.cu
  product.cu
  routes.cu
  solve_flow.cu
  substitute.cu
  tile_flow.cu
  tiled.cu
  triangle.cu
  warm_up.cu
  wide_update.cu)
