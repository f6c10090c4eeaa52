"""Keeps the GradScalers of several workers at one scale.

A scaler sees only its own worker's gradients, but an overflow in any of them skips the step for
all. So all must back off.
"""

import inspect
import math

import torch
from torch.amp.grad_scaler import GradScaler

from ._links import Gradients


def overflowed(gradients: Gradients) -> Gradients:
    """Gradients that the daemon will refuse, even if clipping has made the real ones finite."""
    member, grad = next(iter(gradients.items()))
    return {**gradients, member: torch.full_like(grad, math.inf)}


def report_overflow(optimizer: torch.optim.Optimizer) -> None:
    """Tells the scaler that is stepping `optimizer`.

    torch hands an optimizer only a copy of what its scaler found, and not the scaler. So that is
    looked for among the callers.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(scaler := frame.f_locals.get("self"), GradScaler):
            for found in scaler._found_inf_per_device(optimizer).values():
                found.fill_(1)
            return
