target_sources(nd_ops PRIVATE blockwise.c packed.c)
