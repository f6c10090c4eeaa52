"""The optimizer classes: each is a signature and the name of a daemon's algorithm.

Those that torch.optim has take its arguments, in its order. `foreach` and `fused` choose among
torch's own kernels, and mean nothing here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._optimizer import Optimizer
from ._options import Options, check_possible

if TYPE_CHECKING:
    from typing_extensions import Unpack

Scalar = float | Tensor


class SGD(Optimizer):
    """torch.optim.SGD, in numd."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Scalar = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_possible(differentiable=differentiable)
        own = dict(momentum=momentum, dampening=dampening, nesterov=nesterov)
        super().__init__("sgd", params, lr, weight_decay, maximize, own, options)


class Adam(Optimizer):
    """torch.optim.Adam, in numd."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_possible(capturable=capturable, differentiable=differentiable)
        algorithm = "adamw" if decoupled_weight_decay else "adam"
        own = dict(
            betas=betas, eps=eps, amsgrad=amsgrad, decoupled_weight_decay=decoupled_weight_decay
        )
        super().__init__(algorithm, params, lr, weight_decay, maximize, own, options)


class AdamW(Optimizer):
    """torch.optim.AdamW, in numd."""

    _keeps_decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_possible(capturable=capturable, differentiable=differentiable)
        own = dict(betas=betas, eps=eps, amsgrad=amsgrad, decoupled_weight_decay=True)
        super().__init__("adamw", params, lr, weight_decay, maximize, own, options)


class RMSprop(Optimizer):
    """torch.optim.RMSprop, in numd."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_possible(capturable=capturable, differentiable=differentiable)
        own = dict(alpha=alpha, eps=eps, momentum=momentum, centered=centered)
        super().__init__("rmsprop", params, lr, weight_decay, maximize, own, options)


class Adagrad(Optimizer):
    """torch.optim.Adagrad, in numd."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_possible(differentiable=differentiable)
        own = dict(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value, eps=eps)
        super().__init__("adagrad", params, lr, weight_decay, maximize, own, options)


class Lion(Optimizer):
    """Steps by the sign of a blend of gradient and momentum. Decay is decoupled."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__("lion", params, lr, weight_decay, maximize, dict(betas=betas), options)


class LAMB(Optimizer):
    """Adam with each parameter's direction capped at `max_unorm` (1) times its norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        options.setdefault("max_unorm", 1.0)
        own = dict(betas=betas, eps=eps, amsgrad=amsgrad)
        super().__init__("lamb", params, lr, weight_decay, maximize, own, options)


class LARS(Optimizer):
    """Momentum SGD with each parameter's direction capped at `max_unorm` (0.02) times its norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar,
        momentum: float,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        options.setdefault("max_unorm", 0.02)
        own = dict(momentum=momentum, dampening=dampening, nesterov=nesterov)
        super().__init__("lars", params, lr, weight_decay, maximize, own, options)


class AdEMAMix(Optimizer):
    """Adam with a second, slow momentum. `t_alpha` and `t_beta3` are its warm-ups, in steps."""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar, Scalar] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = dict(betas=betas, alpha=alpha, t_alpha=t_alpha or 0, t_beta3=t_beta3 or 0, eps=eps)
        super().__init__("ademamix", params, lr, weight_decay, maximize, own, options)
