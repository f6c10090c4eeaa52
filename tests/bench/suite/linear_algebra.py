"""The cases of the linear-algebra ops, beside torch.linalg and LAPACK."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import torch

from .draws import Draw
from .problems import Call, Cases, Tensors


def matrices(draw: Draw, dtype: torch.dtype) -> torch.Tensor:
    """Symmetric noise has its eigenvalues within ±√(8 n), so these have theirs from 0.2 to 1.8."""
    n = draw.extent("n", 4, math.sqrt(draw.elements))
    noise = draw.normal(draw.extent("batch", draw.elements / n**2), n, n, dtype=dtype).clamp_(-2, 2)
    a = (noise + noise.mT) / math.sqrt(13 * n + 250)
    a.diagonal(dim1=1, dim2=2).add_(1)
    return a


def factors(draw: Draw, dtype: torch.dtype) -> torch.Tensor:
    """A lower triangle with a dominant diagonal is the factor of a well-conditioned matrix."""
    return matrices(draw, dtype).tril_()


def right_sides(draw: Draw, a: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    batch, n, _ = a.shape
    return draw.normal(batch, n, draw.extent("columns", 1, min(n, 64)), dtype=dtype)


def call(inputs: Tensors, peer: Callable[..., Tensors], **lapack: Callable[..., Any]) -> Call:
    """On the host, torch.linalg is LAPACK too, and it takes a batch without a loop in Python."""

    def on_host(**arrays: Any) -> Tensors:
        return peer(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    exact = all(tensor.dtype == torch.float64 for tensor in inputs.values())
    lapack = {f"LAPACK ({name})": each for name, each in {**lapack, "torch": on_host}.items()}
    return Call(inputs, peer, tolerance=1e-12 if exact else 1e-4, lapack=lapack)


def cholesky(draw: Draw, dtype: torch.dtype = torch.float32) -> Call:
    return call(
        {"a": matrices(draw, dtype)},
        lambda a: {"factor": torch.linalg.cholesky(a)},
        NumPy=lambda a: np.linalg.cholesky(a),
        SciPy=lambda a: scipy.linalg.cholesky(a, lower=True, check_finite=False),
    )


def cholesky_solve(draw: Draw, dtype: torch.dtype = torch.float32) -> Call:
    factor = factors(draw, dtype)
    return call(
        {"factor": factor, "b": right_sides(draw, factor, dtype)},
        lambda factor, b: {"x": torch.cholesky_solve(b, factor)},
    )


def cholesky_solve_mixed(draw: Draw) -> Call:
    """An f32 factor stays on the device, and b is f64, as NumPy makes it by default."""
    factor = factors(draw, torch.float32)
    return Call(
        {"factor": factor, "b": right_sides(draw, factor, torch.float64)},
        lambda factor, b: {"x": torch.cholesky_solve(b, factor.double())},
        kept={"factor"},
    )


def spd_solve(draw: Draw, dtype: torch.dtype = torch.float32) -> Call:
    a = matrices(draw, dtype)
    return call(
        {"a": a, "b": right_sides(draw, a, dtype)},
        lambda a, b: {"x": torch.cholesky_solve(b, torch.linalg.cholesky(a))},
    )


def triangular_solve(draw: Draw) -> Call:
    factor = factors(draw, torch.float32)
    return call(
        {"factor": factor, "b": right_sides(draw, factor, torch.float32)},
        lambda factor, b: {"x": torch.linalg.solve_triangular(factor, b, upper=False)},
    )


def cholesky_inverse(draw: Draw) -> Call:
    return call(
        {"factor": factors(draw, torch.float32)},
        lambda factor: {"inverse": torch.cholesky_inverse(factor)},
    )


def cholesky_logdet(draw: Draw) -> Call:
    return call(
        {"factor": 2 * factors(draw, torch.float32)},
        lambda factor: {"logdet": 2 * factor.diagonal(dim1=1, dim2=2).log().sum(1)},
    )


CASES: Cases = {
    "cholesky": cholesky,
    "cholesky/f64": partial(cholesky, dtype=torch.float64),
    "cholesky_solve": cholesky_solve,
    "cholesky_solve/f64": partial(cholesky_solve, dtype=torch.float64),
    "cholesky_solve/mixed": cholesky_solve_mixed,
    "spd_solve": spd_solve,
    "spd_solve/f64": partial(spd_solve, dtype=torch.float64),
    "triangular_solve": triangular_solve,
    "cholesky_inverse": cholesky_inverse,
    "cholesky_logdet": cholesky_logdet,
}
