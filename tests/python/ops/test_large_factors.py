"""The accuracy promises at sizes whose f64 references only a GPU computes in reasonable time."""

import math
import os

import pytest
import torch
from daemons import numd
from torch.linalg import matrix_norm as norm

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(os.getenv("NUMD_TEST_BACKEND") != "cuda", reason="needs the CUDA back end"),
]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, device="cuda")


def with_ridge(a, ridge):
    a.diagonal().add_(ridge)
    return a


def dense(n):
    x = normal(n, n)
    return with_ridge(x @ x.T / n, 0.01)


def low_rank(n):
    x = normal(n, 64)
    return with_ridge(x @ x.T / 64, 1e-4)


def condition_1e6(n):
    """A log-spaced spectrum, in the basis of the cosine transform with its rows shuffled."""
    index = torch.arange(n, dtype=torch.float64, device="cuda")
    basis = torch.cos(torch.outer(index[torch.randperm(n)] + 0.5, index + 0.5) * (math.pi / n))
    spectrum = 1e-6 ** (index[torch.randperm(n)] / (n - 1))
    return (basis * spectrum) @ basis.T * (2 / n)


def rbf(n):
    points = torch.rand(n, 4, dtype=torch.float64, device="cuda")
    return with_ridge(torch.exp(torch.cdist(points, points).square() / (-2 * 0.3**2)), 1e-4)


def markov(n):
    """Most of each element's terms are too small to move it, but all have one sign."""
    points = torch.rand(n, dtype=torch.float64, device="cuda").sort().values
    return with_ridge(torch.exp(-30 * (points - points[:, None]).abs()), 1e-6)


def scaled_rows(n):
    scales = 1e4 ** torch.rand(n, dtype=torch.float64, device="cuda")
    return dense(n) * scales * scales[:, None]


KINDS = {
    "dense": dense,
    "dense times 1e10": lambda n: dense(n) * 1e10,
    "dense times 1e-10": lambda n: dense(n) * 1e-10,
    "low rank": low_rank,
    "condition 1e6": condition_1e6,
    "rbf": rbf,
    "markov": markov,
    "scaled rows": scaled_rows,
}


def symmetric(a):
    return a.tril() + a.tril(-1).T


def factor(client, given, upper=False, precision="full"):
    """The lower factor, in f64, of the matrix that is stored as "a"."""
    a = client.buffer("a")
    client.call("cholesky", a=a, upper=upper, precision=precision, store={"factor": "l"})
    triangle = client.get("l", out=torch.empty_like(given)).double()
    return triangle.T if upper else triangle


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "upper"), [(7424, False), (9281, True), (16384, False)])
def test_the_f32_promises_hold(client, kind, n, upper):
    torch.manual_seed(n)
    given = symmetric(KINDS[kind](n)).float()
    client.put("a", given)
    a, lower = given.double(), factor(client, given, upper)
    error = lower @ lower.T - a
    print(f"{kind}, {n}: residual {norm(error) / norm(a):.1e}")
    assert torch.equal(lower, lower.tril())
    assert norm(error) / norm(a) <= 2e-6
    assert norm(error, 1) / (n * 2**-24 * norm(a, 1)) < 30

    exact = torch.linalg.cholesky(a)
    drift = 2 * (lower.diagonal() / exact.diagonal()).log().sum()
    # This is how far log det moves if every diagonal element of A is rounded the same way.
    one_rounding = 2**-24 * a.diagonal() @ torch.cholesky_inverse(exact).diagonal()
    print(f"{kind}, {n}: log det is off by {drift / one_rounding:.2f} roundings")
    assert abs(drift) <= 1.5 * one_rounding  # An untruncated diagonal gives rbf over 2.
    if kind == "dense":
        assert abs(drift) <= 1e-6 * n

    lower = factor(client, given, upper, "fast")
    assert norm(lower @ lower.T - a) / norm(a) <= 1e-3


@pytest.mark.parametrize("kind", ["dense", "condition 1e6", "rbf", "markov"])
@pytest.mark.parametrize("n", [7424, 12289, 24576])  # the widest single panel, and many
def test_the_f64_promise_holds(client, kind, n):
    torch.manual_seed(n)
    a = symmetric(KINDS[kind](n))
    client.put("a", a)
    error = a.clone()
    for columns in factor(client, a).split(256, dim=1):  # One long sum would round by as much.
        error -= columns @ columns.T
    residual = norm(error) / norm(a)
    print(f"{kind}, {n}: residual {residual:.1e}")
    assert residual <= (2e-15 if kind == "markov" else 5e-15)  # One running sum gives it 4.7e-15.


def test_a_late_failure_is_reported_exactly(client):
    torch.manual_seed(0)
    a = symmetric(dense(10000)).float()
    a[9000, 9000] = 0.001
    for precision in ("full", "fast"):
        result = client.call(
            "cholesky", a=a, check=False, precision=precision, store={"factor": "l"}
        )
        assert result["info"] == 9001


@pytest.mark.parametrize(("batch", "n"), [(150_000, 32), (34_000, 129)])
def test_a_batch_that_takes_several_launches_is_solved_and_checked_to_its_end(client, batch, n):
    factor, b = 2 * torch.eye(n).repeat(batch, 1, 1), torch.randn(batch, n)
    assert torch.equal(client.cholesky_solve(factor, b), b / 4)
    factor[-1, -1, 0] = 1e5
    with pytest.raises(numd.Singular, match=f"matrix {batch - 1} of"):
        client.cholesky_solve(factor, b)
    factor[-2, 0, -1] = 1
    with pytest.raises(numd.BadArgument, match=f"matrix {batch - 2} of"):
        client.cholesky_solve(factor, b)
