"""torch.optim optimizers whose weights and state live in numd.

    optimizer = numd.torch.AdamW(model.parameters(), lr=3e-4, client=client, name="run1")

`Options` lists what they take besides torch's arguments.
"""

from ._algorithms import LAMB, LARS, SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop
from ._optimizer import Optimizer
from ._options import Options
from ._prune import prune

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "Optimizer",
    "Options",
    "RMSprop",
    "prune",
]
