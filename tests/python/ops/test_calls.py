"""Ops, against NumPy in float64."""

import pickle
from functools import partial

import numd
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

_ROOTS = np.random.default_rng(0).normal(size=(3, 5, 5))
A = _ROOTS @ _ROOTS.swapaxes(1, 2) + np.eye(5)
L = np.linalg.cholesky(A)
U = L.swapaxes(1, 2)
B = _ROOTS[..., :2]
INDEFINITE = np.array([np.eye(2), [[1, 2], [2, 1]]])


@pytest.mark.parametrize(
    ("method", "inputs", "options", "expected"),
    [
        ("cholesky", [A], {}, L),
        ("cholesky", [np.triu(A)], {"upper": np.True_, "precision": "full"}, U),
        ("spd_solve", [A, B], {}, np.linalg.solve(A, B)),
        ("spd_solve", [np.triu(A), B], {"upper": True}, np.linalg.solve(A, B)),
        ("cholesky_solve", [U, B], {"upper": True}, np.linalg.solve(A, B)),
        ("cholesky_solve", [L[0], B[0, :, 0]], {}, np.linalg.solve(A[0], B[0, :, 0])),
        ("triangular_solve", [L, B], {}, np.linalg.solve(L, B)),
        ("triangular_solve", [U, B], {"upper": True, "transpose": True}, np.linalg.solve(L, B)),
        ("cholesky_inverse", [U], {"upper": True}, np.linalg.inv(A)),
        ("cholesky_logdet", [L], {}, np.linalg.slogdet(A)[1]),
    ],
)
def test_every_op_with_every_kind_of_input(client, method, inputs, options, expected):
    def check(result, kind):
        assert isinstance(result, kind)
        got = client.get(result) if kind is numd.Buffer else result
        assert_allclose(np.asarray(got), expected, rtol=0, atol=1e-12, equal_nan=False)

    op = getattr(client, method)
    resident = [client.put(f"input {i}&", x) for i, x in enumerate(inputs)]
    check(op(*inputs, **options), np.ndarray)
    check(op(*(x.tolist() for x in inputs), **options), np.ndarray)
    check(op(*resident, **options), np.ndarray)
    check(op(*resident[:-1], torch.tensor(inputs[-1]), **options), torch.Tensor)
    check(op(*inputs, store="result", **options), numd.Buffer)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_torch_outputs_are_on_the_device_of_the_input(client, device):
    a = torch.tensor([[4, 2], [2, 5]], dtype=torch.bfloat16, device=device)
    expected = torch.tensor([[2.0, 0], [1, 2]], device=device)
    torch.testing.assert_close(client.cholesky(a), expected)


def test_a_failure_is_numpys_too(client):
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite") as caught:
        client.cholesky(INDEFINITE)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, numd.NotPositiveDefinite)
        assert (error.code, error.status) == ("not_positive_definite", 422)
        assert (error.index, error.minor, error.failed) == (1, 2, 1)


def test_info_and_jitter(client):
    assert np.isnan(client.cholesky(INDEFINITE, check=False)[1]).all()
    factor, info, jitter = client.cholesky_ex(INDEFINITE)
    assert (factor[0].tolist(), info.tolist(), jitter) == ([[1, 0], [0, 1]], [0, 2], None)
    _, info, jitter = client.cholesky_ex(INDEFINITE, jitter=np.float64(0.5))
    assert (info.tolist(), jitter.tolist()) == ([0, 0], [0, 5])
    with pytest.raises(numd.NotPositiveDefinite):
        client.cholesky(INDEFINITE, jitter=0.5, tries=1)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_triangle_is_read_only_when_there_is_no_doubt(client, kind):
    a, b = kind([[4.0, 100], [2, 3]]), [1, 2]
    upper = kind([[2, 1], [0, 2**0.5]])
    for call in (
        partial(client.cholesky, a),
        partial(client.cholesky_ex, a),
        partial(client.spd_solve, a, b),
        partial(client.cholesky_solve, upper, b),
        partial(client.triangular_solve, upper, b),
        partial(client.cholesky_inverse, upper),
    ):
        with pytest.raises(numd.BadArgument, match="upper"):
            call()
        torch.testing.assert_close(call(check=False), call(upper=False))
    assert_allclose(client.spd_solve(a, b, upper=False).tolist(), [-0.125, 0.75], rtol=1e-6)
    assert_allclose(client.cholesky_solve(upper, b, upper=True).tolist(), [-0.125, 0.75], rtol=1e-6)


def test_cholesky_ex_reports_all_but_an_ambiguous_triangle(client):
    lost, ambiguous = [[1, np.nan], [np.nan, 1]], [[4, 100], [2, 3]]
    assert client.cholesky_ex([*INDEFINITE, lost]).info.tolist() == [0, 2, 2]
    assert client.cholesky_ex(INDEFINITE, upper=True).info.tolist() == [0, 2]
    with pytest.raises(numd.NotPositiveDefinite):
        client.cholesky_ex(INDEFINITE, check=True)
    for failing in (INDEFINITE[1], lost):
        with pytest.raises(numd.BadArgument, match="upper"):
            client.cholesky_ex([failing, ambiguous])


def test_a_singular_system_is_numpys_failure_too(client):
    with pytest.raises(np.linalg.LinAlgError, match="singular") as caught:
        client.spd_solve([np.eye(2), [[2, 2], [2, 2]]], [[1, 2], [1, 2]])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.status, error.index, error.failed) == (numd.Singular, 422, 1, 1)
    with pytest.raises(numd.Singular):
        client.triangular_solve([[0.0]], [1])
    assert client.triangular_solve([[0.0]], [1], check=False) == np.inf


def test_call_gives_outputs_in_the_ops_order(client):
    outputs = client.call("cholesky", a=A, jitter=1e-9, store={"info": "i"})
    assert list(outputs) == ["factor", "info", "jitter"]
    assert outputs["info"] == numd.Buffer("i", "i32", (3,))
    assert_array_equal(client.get("i"), [0, 0, 0])


@pytest.mark.parametrize(
    ("op", "given", "error", "words"),
    [
        ("lu", {"a": A}, numd.NotFound, "lu"),
        ("cholesky", {"a": A, "uper": True}, ValueError, "uper"),
        ("cholesky", {"a": A, "rhs": np.zeros(100_000)}, ValueError, "rhs"),
        ("cholesky", {"a": B}, numd.BadArgument, "square"),
        ("cholesky", {"a": numd.Buffer("gone", "f64", (1, 1))}, numd.NotFound, "gone"),
        ("cholesky", {"a": A, "jitter": object()}, TypeError, "object"),
    ],
)
def test_bad_calls(client, op, given, error, words):
    with pytest.raises(error, match=words):
        client.call(op, **given)
