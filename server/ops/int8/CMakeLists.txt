target_sources(nd_ops PRIVATE intake.c layouts.c products.c quantize.c table.c)
