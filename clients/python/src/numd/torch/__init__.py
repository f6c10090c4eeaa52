"""torch.optim optimizers whose weights and state live in numd.

    optimizer = numd.torch.AdamW(model.parameters(), lr=3e-4, client=client, name="run1")

`CommonOptions` and `Options` list what they take besides torch's arguments.
"""

from ._algorithms import LAMB, LARS, SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop
from ._optimizer import Optimizer
from ._options import CommonOptions, Options
from ._prune import prune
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
    "SparseMFAC",
    "prune",
]
