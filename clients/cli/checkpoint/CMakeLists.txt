target_sources(numctl PRIVATE checkpoint.c dequantize.c layers.c quantize.c rewrite.c)
