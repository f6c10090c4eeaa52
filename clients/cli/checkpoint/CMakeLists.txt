# What a plan needs is in the library, where the fuzzer of files finds it too.
target_sources(numctl_files PRIVATE config.c document.c foreign.c kinds.c)
target_sources(numctl PRIVATE checkpoint.c dequantize.c folder.c layers.c model.c quantize.c
                              rewrite.c)
