target_sources(nd_ops PRIVATE
  definition.c hyper.c optimizer.c parameter.c state_file.c step.c step_arguments.c)
