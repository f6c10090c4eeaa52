"""The cases of the optimizers, beside torch.optim's quickest form or else bitsandbytes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from harness import numd, transformer_shapes

from . import mfac_peers
from .draws import Draw
from .problems import Cases, Step, Tensors

RATE = 0.01
MFAC_WINDOW = 16
MICROADAM = {"m": 10, "density": 0.01, "topk_block": 29056}


def model(draw: Draw) -> tuple[Tensors, Tensors]:
    """The weights and the gradients of a transformer's blocks.

    The weights are too large for LAMB's limit to bind. bitsandbytes on the CPU applies that limit
    before the bias correction, and would take other steps.
    """
    layers = draw.extent("layers", 1, draw.elements ** (1 / 6))
    width = draw.extent("width", math.sqrt(draw.elements / 12 / layers))
    shapes = {f"p{i}": shape for i, shape in enumerate(transformer_shapes(layers, width))}
    params = {name: draw.normal(*shape).add_(8) for name, shape in shapes.items()}
    return params, {name: draw.normal(*shape) for name, shape in shapes.items()}


def elementwise(
    kind: Callable[..., Any],
    peer: Callable[..., Any],
    draw: Draw,
    state: str = "fp32",
    **settings: Any,
) -> Step:
    settings["lr"] = RATE
    return Step(
        *model(draw),
        kind,
        partial(peer, **settings),
        settings | {"state": state},
        library=getattr(peer, "func", peer).__module__.partition(".")[0],
        tolerance=1e-3 if state == "fp32" else 0.1,
    )


def microadam(draw: Draw) -> Step:
    """The peer is fused AdamW, whose first step is the same for a block's largest gradients."""

    def narrow(change: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        blocks = grad.abs().flatten().split(MICROADAM["topk_block"])
        chosen = [b >= b.topk(math.ceil(len(b) * MICROADAM["density"])).values[-1] for b in blocks]
        return change * torch.cat(chosen).view_as(change)

    return Step(
        *model(draw),
        numd.torch.MicroAdam,
        partial(torch.optim.AdamW, lr=RATE, weight_decay=0, fused=True),
        {"lr": RATE, **MICROADAM},
        tolerance=0.02,
        checked_steps=1,
        narrow=narrow,
        window=MICROADAM["m"],
    )


class MfacPeer:
    """Gives a closed form the `step()` of a torch optimizer."""

    def __init__(self, form: Callable[..., Any], params: list[torch.Tensor], **settings: Any):
        (self._param,) = params
        self._form = form(MFAC_WINDOW, len(self._param), self._param.device, **settings)
        self._form.param = self._param

    def step(self) -> None:
        self._form.step(self._param.grad)


def mfac(kind: Callable[..., Any], form: Callable[..., Any], draw: Draw) -> Step:
    """The damping is near a gradient's squared norm over m, so one gradient can fill the window."""
    count = draw.extent("count", draw.elements / 4)
    damp = count / MFAC_WINDOW
    return Step(
        {"p0": draw.normal(count)},
        {"p0": draw.normal(count)},
        kind,
        partial(MfacPeer, form, rate=damp, damp=damp),
        {"lr": damp, "damp": damp, "m": MFAC_WINDOW},
        tolerance=0.02,
        window=MFAC_WINDOW,
    )


def fused(kind: Callable[..., Any]) -> Callable[..., Any]:
    return partial(kind, fused=True)


CASES: Cases = {
    "sgd": partial(elementwise, numd.torch.SGD, fused(torch.optim.SGD), momentum=0.9),
    "adam": partial(elementwise, numd.torch.Adam, fused(torch.optim.Adam)),
    "adamw": partial(elementwise, numd.torch.AdamW, fused(torch.optim.AdamW)),
    "adamw/8bit": partial(elementwise, numd.torch.AdamW, bnb.optim.AdamW8bit, state="blockwise8"),
    "rmsprop": partial(elementwise, numd.torch.RMSprop, torch.optim.RMSprop),
    "adagrad": partial(elementwise, numd.torch.Adagrad, torch.optim.Adagrad),
    "lion": partial(elementwise, numd.torch.Lion, bnb.optim.Lion),
    "lamb": partial(elementwise, numd.torch.LAMB, bnb.optim.LAMB),
    "lars": partial(elementwise, numd.torch.LARS, bnb.optim.LARS, momentum=0.9),
    "ademamix": partial(elementwise, numd.torch.AdEMAMix, bnb.optim.AdEMAMix),
    "microadam": microadam,
    "mfac": partial(mfac, numd.torch.MFAC, mfac_peers.DensePeer),
    "sparse_mfac": partial(mfac, numd.torch.SparseMFAC, mfac_peers.SparsePeer),
}
