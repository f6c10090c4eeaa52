"""torch.optim optimizers whose weights and state live in numd, and runs that survive a crash.

    optimizer = numd.torch.AdamW(model.parameters(), lr=3e-4)
    run = numd.torch.Run("run1", {"model": model, "optimizer": optimizer})

`CommonOptions` and `Options` list what the optimizers take besides torch's arguments.
"""

from ._algorithms import LAMB, LARS, SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop
from ._optimizer import Optimizer
from ._options import CommonOptions, Options
from ._prune import prune
from ._runs.run import Run
from ._trainers.attach import attach
from ._window_algorithms import MFAC, MicroAdam, SparseMFAC

__all__ = [
    "LAMB",
    "LARS",
    "MFAC",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "CommonOptions",
    "Lion",
    "MicroAdam",
    "Optimizer",
    "Options",
    "RMSprop",
    "Run",
    "SparseMFAC",
    "attach",
    "prune",
]
