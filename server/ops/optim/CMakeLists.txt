target_sources(nd_ops PRIVATE
  definition.c first_order.c gradients.c hyper.c keeper.c mfac.c microadam.c move.c optimizer.c
  round.c setting.c state_file.c step.c step_arguments.c window.c)
