"""What a case gives: the data of a call or a step, and the peer that does the same work."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .draws import Draw

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Call:
    """One call of an op.

    `peer` takes the inputs as keywords, and returns outputs under numd's names. They must be
    within `tolerance` of numd's, relative to their norm. The inputs in `kept`, such as a layer's
    weights, are on the device beforehand through every interface. Each function in `lapack` does
    the peer's work on NumPy arrays.
    """

    inputs: Tensors
    peer: Callable[..., Tensors]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    library: str = "torch"
    tolerance: float = 1e-5
    kept: Collection[str] = ()
    lapack: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """Steps of an optimizer, all on the same gradients.

    `kind` is the class in numd.torch, and `peer` makes the other optimizer from its parameters.
    After `checked_steps`, numd must have changed the weights as the peer has, or as `narrow` makes
    of the peer's change and the gradient. The time of a step counts once `window` steps are taken.
    """

    params: Tensors
    grads: Tensors
    kind: Callable[..., Any]
    peer: Callable[[list[torch.Tensor]], Any]
    settings: Mapping[str, Any]
    library: str = "torch"
    tolerance: float = 1e-3
    checked_steps: int = 2
    narrow: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda change, _: change
    window: int = 0


Cases = Mapping[str, Callable[[Draw], Call | Step]]
"""The keys are the name of an op or an algorithm, and after a slash that of a variant."""
