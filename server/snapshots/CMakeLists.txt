add_library(nd_snapshots STATIC disk.c format.c read.c read_pruners.c record.c snapshots.c write.c)
target_link_libraries(nd_snapshots PUBLIC nd_access nd_ops PkgConfig::XXHASH)
