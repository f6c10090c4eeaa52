"""Inputs for the tests of backward passes, and each op as torch.linalg would compute it."""

import torch
from daemons import BACKEND

N = 3


def normal(*shape, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=random, dtype=torch.float64).to(BACKEND)


def symmetric(*batch):
    g = normal(*batch, N, N, seed=1)
    a = g @ g.mT + torch.eye(N, device=BACKEND)
    return (a + a.mT) / 2


def matrices_for(op, *batch, upper=False):
    a = symmetric(*batch)
    return a if op in ("cholesky", "spd_solve") else torch.linalg.cholesky(a, upper=bool(upper))


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def gradients(function, *inputs):
    """Of a fixed, random weighting of the result."""
    inputs = leaves(*inputs)
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, normal(*result.shape, seed=2).to(result))


# The factors are lower, and each b is a matrix.
REFERENCES = {
    "cholesky": torch.linalg.cholesky,
    "spd_solve": lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky(a)),
    "cholesky_solve": lambda t, b: torch.linalg.solve(t.tril() @ t.tril().mT, b),
    "triangular_solve": lambda t, b: torch.linalg.solve_triangular(t, b, upper=False),
    "cholesky_inverse": lambda t: torch.linalg.inv(t.tril() @ t.tril().mT),
    "cholesky_logdet": lambda t: torch.logdet(t.tril() @ t.tril().mT),
}


def inputs_for(op, *batch, upper=False):
    matrices = matrices_for(op, *batch, upper=upper)
    return [matrices, normal(*batch, N, 2)] if op.endswith("solve") else [matrices]
