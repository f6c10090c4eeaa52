target_sources(nd_ops PRIVATE define.c intake.c pruner.c results.c saving.c)
