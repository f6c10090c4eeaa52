"""Block top-k, gather, scatter and zero, and the inverse-Fisher product, against float64 NumPy."""

import math

import numd
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from plain_json import post

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
X = np.array([1, -5, 2, 2, 0, 7, -7, 3, 9, -9], np.float32)
PATTERN = {"topk_block": 4, "k": 2}
INDICES = np.array([1, 2, 1, 2, 0, 1])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def top_indices(x, topk_block, density=0.01, k=None):
    """Each slot's index in its block, and where that block starts."""
    indices, starts = [np.zeros((*x.shape[:-1], 0), int)], []
    for start in range(0, x.shape[-1], topk_block):
        block = x.double().numpy()[..., start : start + topk_block]
        kept = min(k, block.shape[-1]) if k else math.ceil(block.shape[-1] * density)
        indices.append(np.sort(np.argsort(-abs(block), kind="stable")[..., :kept]))
        starts += [start] * kept
    return torch.from_numpy(np.concatenate(indices, -1)), torch.tensor(starts, dtype=torch.int64)


def shuffled_within_blocks(starts):
    return (starts.numpy() + np.random.default_rng(0).random(len(starts))).argsort()


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ((0,), dict(topk_block=8)),
        ((0, 9), dict(topk_block=8)),
        ((3, 0), dict(topk_block=8)),
        ((1,), dict(topk_block=65536)),
        ((7,), dict(topk_block=1)),
        ((2, 3, 1001), dict(topk_block=100, density=0.07)),
        ((2, 131), dict(topk_block=64, k=5)),
        ((33,), dict(topk_block=16, density=1)),
        ((70001,), dict(topk_block=65536, density=0.05)),  # thousands kept, and indices past 2^15
    ],
)
def test_the_four_ops(client, shape, pattern, dtype):
    x = normal(*shape).mul(16).round().to(dtype)  # full of ties
    indices, starts = top_indices(x, **pattern)
    found = client.call("block_topk", x=x, **pattern)
    assert_same(found["indices"], indices.int())
    assert_same(found["values"], x.gather(-1, indices + starts))

    order = shuffled_within_blocks(starts)
    given = dict(x=x, indices=indices[..., order], **pattern)
    places, values = (indices + starts)[..., order], normal(*indices.shape, seed=1)
    assert_same(client.call("sparse_gather", **given)["values"], x.gather(-1, places))
    assert_same(client.call("sparse_zero", **given)["x"], x.scatter(-1, places, 0))
    changed = client.call("sparse_scatter", values=values, **given)["x"]
    assert_same(changed, x.scatter(-1, places, values.to(dtype)))


@pytest.mark.parametrize("dtype", ["int64", "int32", "int16", "int8", "uint8"])
def test_indices_of_any_integer_dtype(client, dtype):
    values = client.call("sparse_gather", x=X, indices=INDICES.astype(dtype), **PATTERN)["values"]
    assert values.tolist() == [-5, 2, 7, -7, 9, -9]


def test_i16_indices_are_unsigned(client):
    indices = np.array([65535, 32768], np.uint16).view(np.int16)
    given = dict(x=np.arange(65536), indices=indices, topk_block=65536, k=2)
    assert client.call("sparse_gather", **given)["values"].tolist() == [65535, 32768]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "wanted"), [*zip(["f32", "f16", "bf16"], DTYPES, strict=True)])
def test_out_dtype(client, dtype, name, wanted):
    x, pattern = normal(50).to(dtype), dict(topk_block=16, k=3, out_dtype=name)
    found = client.call("block_topk", x=x, **pattern)
    assert_same(found["values"], x[sum(top_indices(x, 16, k=3))].to(wanted))
    gathered = client.call("sparse_gather", x=x, indices=found["indices"], **pattern)
    assert_same(gathered["values"], found["values"])


def test_infinity_ranks_first_and_nan_can_be_zeroed(client):
    x = np.array([1, -np.inf, 3e38, 2])
    found = client.call("block_topk", x=x, topk_block=4, k=1)["values"]
    assert (found.dtype, found.tolist()) == (np.float32, [-np.inf])
    zeroed = client.call("sparse_zero", x=[np.nan, 1], indices=[0, 0], topk_block=2, k=2)["x"]
    assert zeroed.tolist() == [0, 1]


@pytest.mark.parametrize("mappable", [False, True])
def test_a_buffer_changes_only_through_store(client, mappable):
    x = client.put("x", X, mappable=mappable)
    indices = client.call("block_topk", x=x, store="indices", **PATTERN)["indices"]
    assert indices == numd.Buffer("indices", "i32", (6,))
    zeroed = client.call("sparse_zero", x=x, indices=indices, **PATTERN)["x"]
    assert zeroed.tolist() == [1, 0, 0, 2, 0, 0, 0, 3, 0, 0]
    with pytest.raises(numd.BadArgument, match=r"values: element 5 is 1e\+300"):
        values = [0, 0, 0, 0, 0, 1e300]
        client.call("sparse_scatter", x=x, indices=indices, values=values, store=x, **PATTERN)
    assert_array_equal(client.get(x), X)
    client.call("sparse_zero", x=x, indices=indices, store=x, **PATTERN)
    assert_array_equal(client.get(x), zeroed)


def test_plain_json(client):
    body = {"x": [1, 0.1, 3], "indices": [2], "values": [0.5], "topk_block": 3}
    x = post(client, "sparse_scatter", body)["x"]
    assert x == {"dtype": "f32", "shape": [3], "data": [1, 0.1, 0.5]}
    refusal = post(client, "sparse_scatter", body | {"indices": [1.5]})["error"]
    assert "indices: element 0 is 1.5" in refusal["message"]
    y = post(client, "fisher_solve", {"x": [4, 4], "window": [[1, 0]], "indices": None, "damp": 1})
    assert y["y"]["data"] == pytest.approx([2, 4])


def test_countless_empty_vectors(client):
    x = client.zeros("x", (2**40, 0))
    found = client.call("block_topk", x=x, topk_block=8, store={"indices": "i", "values": "v"})
    client.call("sparse_scatter", x=x, topk_block=8, store="x", **found)
    assert (
        client.call("fisher_solve", x=x, window=np.zeros((2, 0)), store="y")["y"].shape == x.shape
    )


def changed(array, at, value):
    copy = array.copy()
    copy[at] = value
    return copy


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(topk_block=None), "argument topk_block is missing"),
        (dict(topk_block=0), "topk_block: 0 is below"),
        (dict(topk_block=65537), "topk_block: 65537 is above"),
        (dict(topk_block=2**64), "topk_block"),
        (dict(k=0), "k: 0 is below"),
        (dict(density=0.5), "density or k"),
        (dict(k=None, density=0), "density.*above 0"),
        (dict(k=None, density=1.5), "density.*above"),
        (dict(x=np.float32(1)), "not a scalar"),
        (dict(x=np.stack([X, changed(X, 7, np.nan)])), "element 17 is NaN"),
        (dict(x=np.array([1e300])), "x: element 0 .* f32 cannot hold"),
        (dict(x=X * 1e5, out_dtype="f16"), "f16 cannot hold"),
        (dict(out_dtype="f64"), "out_dtype must be f32, f16 or bf16"),
        (dict(out_dtype="f8"), "out_dtype.*f8"),
    ],
)
def test_topk_refusals(client, change, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call("block_topk", **{"x": X, **PATTERN, **change})


@pytest.mark.parametrize("op", ["sparse_gather", "sparse_scatter", "sparse_zero"])
@pytest.mark.parametrize(
    ("indices", "words"),
    [
        (None, "input indices is missing"),
        (INDICES[1:], r"shape \[5\] and must have \[6\]"),
        (INDICES[None], r"shape \[1, 6\] and must have \[6\]"),
        (INDICES.astype(np.float32), "must be integers"),
        (INDICES.astype(bool), "must be integers"),
        (changed(INDICES, 2, 4), "element 2 is 4, outside its block of 4"),
        (changed(INDICES, 5, 2), "element 5 is 2, outside its block of 2"),
        (changed(INDICES, 0, -1), "element 0 is -1, outside"),
        (changed(INDICES, 0, 65536), "element 0 is 65536, outside"),
        (changed(INDICES, 0, 2**32), "element 0 is 4294967296, outside"),
    ],
)
def test_bad_indices(client, op, indices, words):
    values = {"values": np.zeros(6)} if op == "sparse_scatter" else {}
    with pytest.raises(numd.BadArgument, match=words):
        client.call(op, x=X, indices=indices, **values, **PATTERN)


def test_scatter_refusals(client):
    given = dict(x=X, indices=changed(INDICES, 3, 1), **PATTERN)
    assert client.call("sparse_gather", **given)["values"].tolist() == [-5, 2, 7, 7, 9, -9]
    with pytest.raises(numd.BadArgument, match="element 3 is 1, which repeats"):
        client.call("sparse_scatter", values=np.zeros(6), **given)
    with pytest.raises(numd.BadArgument, match=r"values has shape \[7\]"):
        client.call("sparse_scatter", values=np.zeros(7), **given)


@pytest.mark.large
def test_past_2_to_the_31(client, daemon):
    if daemon.backend != "cuda":
        pytest.skip("it takes 8 GiB")
    x, pattern = client.zeros("x", (2**31 + 65,), "bf16"), dict(topk_block=65536, k=1)
    indices, values = np.arange(32769) % 65, np.arange(32769) % 200 + 1
    client.call("sparse_scatter", x=x, indices=indices, values=values, store=x, **pattern)
    found = client.call("block_topk", x=x, out_dtype="f32", **pattern)
    assert_array_equal(found["indices"], indices)
    assert_array_equal(found["values"], values)


# ---- The inverse-Fisher product ----


def check_product(y, window, x, damp, m=None):
    window, x = window.double().numpy(), x.double().numpy()
    fisher = damp * np.eye(x.shape[-1]) + window.T @ window / (m or max(len(window), 1))
    expected = x @ np.linalg.inv(fisher)
    assert (y.dtype, y.shape) == (torch.float32, x.shape)
    assert np.linalg.norm(y.numpy() - expected) <= 2e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("rows", "shape", "settings", "dtype"),
    [
        (1, (1,), dict(damp=0.5), torch.float32),
        (0, (2, 9), dict(damp=0.25), torch.float32),
        (3, (0, 9), dict(damp=0.25), torch.float32),
        (7, (301,), dict(damp=1e-6), torch.float64),
        (7, (2, 3, 301), dict(damp=0.1, m=100), torch.bfloat16),
        (96, (19, 257), dict(damp=1e-3), torch.float16),
        (40, (5, 13), dict(damp=1.0), torch.float32),
    ],
)
def test_dense_window(client, rows, shape, settings, dtype):
    window, x = normal(rows, shape[-1]).to(dtype), normal(*shape, seed=1).to(dtype)
    y = client.call("fisher_solve", x=x, window=window, **settings)["y"]
    check_product(y, window, x, **settings)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("rows", [0, 1, 96])
def test_sparse_window(client, rows, ordered, dtype):
    pattern, x = dict(topk_block=100, density=0.1), normal(3, 333, seed=1)
    indices, starts = top_indices(normal(rows, 333), **pattern)
    if not ordered:
        indices = indices[:, shuffled_within_blocks(starts)]
    values = normal(*indices.shape, seed=2).relu().to(dtype)  # half are zeros
    window = client.put("window", values)
    y = client.call("fisher_solve", x=x, window=window, indices=indices, damp=0.01, **pattern)["y"]
    check_product(y, torch.zeros(rows, 333).scatter(1, indices + starts, values.float()), x, 0.01)
    assert_same(client.get(window, out=torch.empty_like(values)), values)


def test_order_within_blocks_changes_no_bit_of_long_rows(client):
    x, pattern = client.put("x", normal(1_500_000)), dict(topk_block=50_000, k=2)
    indices = np.random.default_rng(0).integers(49_999, size=(5, 30, 1)) + np.arange(2)
    values = normal(5, 30, 2).numpy()
    ascending, descending = (
        client.call(
            "fisher_solve", x=x, window=v.reshape(5, 60), indices=i.reshape(5, 60), **pattern
        )
        for v, i in [(values, indices), (values[..., ::-1], indices[..., ::-1])]
    )
    assert_array_equal(descending["y"], ascending["y"])


SPARSE = dict(window=np.ones((1, 6)), indices=INDICES[None], **PATTERN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(window=X), "a row for each gradient"),
        (dict(window=np.ones((2, 9))), "x have 10 elements"),
        (dict(m=1), "m is 1, but window has 2 rows"),
        (dict(m=2**40), "m: .* above"),
        (dict(damp=0), "damp: 0 is below"),
        (dict(damp=1e308), "damp.*above"),
        (dict(topk_block=4), "no indices"),
        (SPARSE | dict(topk_block=None), "topk_block is missing"),
        (SPARSE | dict(k=1), r"window has shape \[1, 6\] and must have \[1, 3\]"),
        (SPARSE | dict(indices=INDICES), r"indices has shape \[6\]"),
        (SPARSE | dict(indices=changed(INDICES, 5, 2)[None]), "outside its block"),
        (SPARSE | dict(indices=changed(INDICES, 1, 1)[None]), "repeats"),
    ],
)
def test_fisher_refusals(client, change, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call("fisher_solve", **{"x": X, "window": np.ones((2, 10)), **change})


def test_windows_that_cannot_be_factored(client):
    with pytest.raises(numd.NotPositiveDefinite, match="row 1 of window") as caught:
        client.call("fisher_solve", x=X, window=np.stack([X, changed(X, 3, np.nan)]))
    assert caught.value.minor == 2
    with pytest.raises(numd.TooLarge, match="65537 rows"):
        client.call("fisher_solve", x=X[:1], window=np.ones((65537, 1)))


def test_a_damp_that_rounding_swallows_is_an_error(client):
    given = dict(x=[1.0, 1.0], window=[[1e-6, 0], [0, 1]])
    assert client.call("fisher_solve", **given, damp=1e-11)["y"][1] == pytest.approx(2, rel=1e-4)
    with pytest.raises(numd.NotPositiveDefinite, match=r"row 1 .* lost to rounding"):
        client.call("fisher_solve", **given, damp=1e-20)


def test_many_short_vectors_and_rows_are_too_much_work(client):
    with pytest.raises(numd.TooLarge, match="multiply-adds"):
        client.call("fisher_solve", x=np.ones((1 << 19, 1), "f"), window=np.ones((1 << 16, 1), "f"))


def test_a_repeated_i16_index_is_named_as_unsigned(client):
    given = dict(x=np.ones(40_001, "f"), values=[1, 2], topk_block=65536, k=2)
    with pytest.raises(numd.BadArgument, match="element 1 is 40000, which repeats"):
        client.call("sparse_scatter", indices=np.full(2, 40_000).astype(np.int16), **given)
