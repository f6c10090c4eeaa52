"""The optimizer classes that keep a window of the last `m` gradients in place of running averages.

The arguments after the star shape the state, so they are the same for every group and for good.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import ParamsT

from .._tensors import dtype_name
from ._algorithms import Scalar
from ._optimizer import Optimizer
from ._options import CommonOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MicroAdam(Optimizer):
    """Adam from each gradient's largest `density`, the rest carried over in four bits.

    At the defaults its state is 0.9 bytes a parameter. Decay is decoupled.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        alpha: float = 0,
        *,
        m: int = 10,
        density: float = 0.01,
        topk_block: int = 29056,
        quant_block: int = 100000,
        **options: Unpack[CommonOptions],
    ) -> None:
        own = dict(betas=betas, eps=eps, alpha=alpha)
        window = dict(m=m, density=density, topk_block=topk_block, quant_block=quant_block)
        super().__init__("microadam", params, lr, weight_decay, False, own, options, window)


class MFAC(Optimizer):
    """Preconditions by the inverse Fisher matrix of each group's last `m` gradients, plus `damp`.

    Its state is 4 `m` bytes a parameter. Every step needs every gradient. Decay is decoupled.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        damp: float = 1e-6,
        weight_decay: float = 0,
        *,
        m: int = 1024,
        **options: Unpack[CommonOptions],
    ) -> None:
        own = dict(damp=damp)
        super().__init__("mfac", params, lr, weight_decay, False, own, options, dict(m=m))


class SparseMFAC(Optimizer):
    """MFAC from each gradient's largest `density`, the rest carried over to the next step."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        damp: float = 1e-6,
        weight_decay: float = 0,
        *,
        m: int = 1024,
        density: float = 0.01,
        topk_block: int = 25344,
        state_dtype: torch.dtype | str = torch.float32,
        **options: Unpack[CommonOptions],
    ) -> None:
        own, dtype = dict(damp=damp), dtype_name(state_dtype)
        window = dict(m=m, density=density, topk_block=topk_block, state_dtype=dtype)
        super().__init__("sparse_mfac", params, lr, weight_decay, False, own, options, window)
