"""Inputs whose meaning a plain conversion to an array would change."""

import numd
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

A = np.array([[4.0, 2], [2, 3]])
MASKED = np.ma.array([1.0, 2], mask=[False, True])


class Variable:
    def __array__(self, dtype=None, copy=None):
        return MASKED


@pytest.mark.filterwarnings("ignore:.*(MaskedTensor|masked element)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: MASKED,
        lambda: np.ma.array([1.0, 2]),
        lambda: [[1, 2], MASKED],
        lambda: ([[1.0, np.ma.masked]],),
        Variable,
        lambda: torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
        lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0, requires_grad=True),
    ],
)
def test_a_masked_array_is_refused_everywhere(client, make):
    run = client.define_optimizer("run", "sgd", [client.zeros("w", 2, "f32")], lr=1)
    pruner = client.define_pruner("p", 2, 1)
    for use in (
        lambda x: client.put("x", x),
        lambda x: client.put_many({"x": x}),
        lambda x: client.spd_solve(A, x),
        lambda x: client.cholesky(x),
        lambda x: client.call("mul", a=x, b=x),
        lambda x: numd.Cluster([client]).spd_solve(A, x),
        lambda x: run.step({"w": x}),
        pruner.add,
    ):
        with pytest.raises(TypeError, match="no masks"):
            use(make())
    assert [buffer.name for buffer in client.buffers()] == ["w"] and run.steps == 0


def test_a_mask_is_refused_on_a_destination_and_an_argument(client):
    with pytest.raises(TypeError, match="no masks"):
        client.get(client.put("x", [3.0, 4]), out=MASKED.copy())
    with pytest.raises(TypeError, match="no masks"):
        client.cholesky(A, jitter=np.ma.masked)


def test_a_sparse_matrix_is_named(client):
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(TypeError, match=r"toarray\(\) on a csr_array"):
        client.cholesky(sparse.csr_array(A))


@pytest.mark.parametrize("gradient", [[np.array(1j), 2], [None, 1], ["1", "2"]])
def test_a_gradient_in_a_list_is_real(client, gradient):
    run = client.define_optimizer("run", "sgd", [client.zeros("w", 2, "f32")], lr=1)
    with pytest.raises(TypeError):
        run.step({"w": gradient}, check=False)
    assert not client.get("w").any()


@pytest.mark.parametrize(
    ("dtype", "largest", "signed"),
    [("u2", 2**16 - 1, "i4"), ("u4", 2**32 - 1, "i8"), ("u8", 2**63 - 1, "i8")],
)
def test_unsigned_integers_widen(client, dtype, largest, signed):
    x = np.array([[0, largest], [1, 2]], dtype)
    for each in (x, x.astype(f">{dtype}"), np.asfortranarray(x), torch.from_numpy(x)):
        assert_array_equal(client.get(client.put("x", each)), x.astype(signed), strict=True)
    assert client.put("x", x[:0]).shape == (0, 2)
    assert_allclose(client.spd_solve(A.astype(dtype), x[1]), [-0.125, 0.75])


def test_unsigned_integers_that_widening_would_change(client):
    for x in (np.uint64([1, 2**63]), torch.tensor([2**63], dtype=torch.uint64), [2**63]):
        with pytest.raises(ValueError, match=f"{2**63} does not fit"):
            client.put("x", x)
    with pytest.raises(TypeError, match="uint16"):
        client.call("dequantize", q=np.uint16([1, 2]), format="nf4", scaling="none")


def test_pandas_labels_must_agree(client):
    pd = pytest.importorskip("pandas")
    a, b = pd.DataFrame(A, ["x", "y"], ["x", "y"]), pd.Series([1, 2], ["x", "y"])
    numbered = pd.DataFrame(A, [1, 2], ["1", "2"])
    for given in [(a, b), (a, pd.Series([1, 2])), (pd.DataFrame(A), b), (numbered, [1, 2])]:
        assert_allclose(client.spd_solve(*given), [-0.125, 0.75])
    for use in (
        lambda: client.spd_solve(a, b[::-1]),
        lambda: client.spd_solve(a, b.rename({"y": "z"})),
        lambda: client.spd_solve(pd.DataFrame(A), pd.Series([1, 2])[::-1]),
        lambda: numd.Cluster([client]).spd_solve(a, b[::-1].to_frame()),
        lambda: client.call("mul", a=b, b=b[::-1]),
        lambda: client.put("a", a[["y", "x"]]),
        lambda: client.put("a", numbered[::-1]),
        lambda: client.put("rows", [b, b[::-1]]),
    ):
        with pytest.raises(ValueError, match="labels disagree: position"):
            use()


def test_a_missing_value_of_pandas_is_never_a_number(client):
    pd = pytest.importorskip("pandas")
    for dtype in ("Int64", "Float64", "category"):
        stored = client.put("x", pd.Series([1, None], dtype=dtype))
        assert_array_equal(client.get(stored), [1, np.nan])
    with pytest.raises(TypeError, match="no dtype"):
        client.put("x", pd.Series([True, None], dtype="boolean"))
