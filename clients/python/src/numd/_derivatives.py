"""The backward passes of the linear-algebra ops.

The daemons do the solves, and torch does the products. Each step is itself differentiable, which
gives the higher derivatives.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Finite differences nudge one element at a time, and so leave a matrix not quite symmetric and a
# factor not quite triangular. Up to this share of its neighbours, an element counts as a nudge.
_NUDGE = 1e-4


def as_read(name: str, matrices: Tensor, upper: bool | None, check: bool) -> Tensor:
    """The symmetric `a` or triangular `factor` that the op takes these matrices for.

    Autograd carries the gradient back through this, to the elements that were read. An ambiguous
    matrix is left as it is, for the daemon to refuse.
    """
    matrices = matrices.to_dense()
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.numel():
        return matrices
    if name == "factor":
        if upper is None and check:
            return matrices.tril().where(_is_lower(matrices.detach()), matrices)
        return matrices.triu() if upper else matrices.tril()

    lower = matrices.mT if upper else matrices
    mirrored = lower.tril() + lower.tril(-1).mT
    if upper is not None:
        return mirrored
    asymmetry = _asymmetry(matrices.detach())
    # A diagonal matrix counts as symmetric, but weak correlations below zeros must not be halved.
    is_lower = _is_lower(matrices.detach()) & (asymmetry > _NUDGE / 10)
    averaged = matrices + (matrices.mT - matrices) / 2
    return averaged.where(
        (asymmetry <= _NUDGE) & ~is_lower, mirrored.where(is_lower | (not check), matrices)
    )


def _largest(matrices: Tensor) -> Tensor:
    return matrices.abs().amax((-2, -1), keepdim=True)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _is_lower(matrices: Tensor) -> Tensor:
    """An upper triangle never passes, however small it is, since nothing lies below it."""
    above = matrices.triu(1).abs().amax(-1, keepdim=True)
    scale = _largest(matrices.tril(-1)).minimum(_diagonal(matrices).abs()[..., None])
    return ((above == 0) | (above <= _NUDGE * scale)).all(-2, keepdim=True)


def _asymmetry(matrices: Tensor) -> Tensor:
    """The largest |a_ij - a_ji| / sqrt(a_ii a_jj) of each matrix."""
    roots = _diagonal(matrices).abs().sqrt()
    gaps = matrices - matrices.mT
    return _largest((gaps / roots[..., :, None] / roots[..., None, :]).where(gaps != 0, 0))


def cholesky(call: Callable[..., Any], factor: Tensor, grad: Tensor, upper: bool) -> Tensor:
    """The symmetric gradient of A: L⁻ᵀ S L⁻¹ / 2, where S mirrors the lower triangle of Lᵀ grad."""
    if upper:
        factor, grad = factor.mT, grad.mT
    product = factor.mT @ grad.tril()
    result = product.tril() + product.tril(-1).mT
    for _ in range(2):
        options = {"upper": False, "transpose": True, "check": False}
        result = call("triangular_solve", factor=factor, b=result, **options)["x"].mT
    return (result + result.mT) / 4


def solve(
    op: str, matrices: Tensor, x: Tensor, grad_b: Tensor, upper: bool, transpose: bool
) -> Tensor:
    """The gradient of a solve's matrices. For M x = b, that of M is -grad_b xᵀ."""
    x, grad_b = _columns(x, matrices), _columns(grad_b, matrices)
    if op == "triangular_solve":
        return -x @ grad_b.mT if transpose else -grad_b @ x.mT
    if op == "spd_solve":
        product = grad_b @ x.mT
        return (product + product.mT) / -2
    lower = matrices.mT if upper else matrices
    result = -grad_b @ (x.mT @ lower) - x @ (grad_b.mT @ lower)
    return result.mT if upper else result


def _columns(sides: Tensor, matrices: Tensor) -> Tensor:
    """All the right-hand sides that each matrix serves, as [..., n, k]."""
    if sides.ndim < matrices.ndim:
        return sides[..., None]
    return sides.movedim(-2, 0).flatten(1) if sides.ndim > matrices.ndim else sides


def inverse(factor: Tensor, inverse: Tensor, grad: Tensor, upper: bool) -> Tensor:
    """The inverse solves A X = I."""
    return solve("cholesky_solve", factor, inverse, inverse @ grad, upper, False)


def logdet(factor: Tensor, grad: Tensor) -> Tensor:
    return torch.diag_embed(2 * grad[..., None] / _diagonal(factor))
