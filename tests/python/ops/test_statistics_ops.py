"""Quantiles, the histogram and percentile clipping, against bitsandbytes' outputs and NumPy."""

import math

import numd
import numpy as np
import pytest
import torch
from plain_json import post
from safetensors.numpy import load_file

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def recorded(data, name):
    return load_file(data / f"vectors/bitsandbytes/{name}.safetensors")


def assert_close(ours, expected, rtol=0, atol=0):
    np.testing.assert_allclose(ours, expected, rtol, atol, equal_nan=False)


# ---- Quantiles ----


def quantiles(client, x, **arguments):
    return np.asarray(client.call("estimate_quantiles", x=x, **arguments)["quantiles"])


def plain_quantiles(x, num_quantiles=256, offset=None):
    offset = 0.5 / num_quantiles if offset is None else offset
    length = min(x.size, 4096)
    chunks = np.sort(x[: x.size // length * length].astype(np.float64).reshape(-1, length))
    ranks = np.floor((offset + np.arange(256) * (1 - 2 * offset) / 255) * (length - 1) + 0.5)
    kept = 255 * np.arange(num_quantiles) // (num_quantiles - 1)
    return chunks[:, ranks.astype(int)].mean(axis=0)[kept]


@pytest.mark.parametrize("case", ["short", "long"])
def test_recorded_quantiles(client, data, case):
    theirs = recorded(data, "quantiles")
    assert_close(quantiles(client, theirs[f"x_{case}"]), theirs[f"q_{case}"], atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [256, 257, 1001, 4096, 4097, 3 * 4096 + 77])
def test_quantiles(client, dtype, count):
    x = torch.randn(count, generator=torch.Generator().manual_seed(count)).to(dtype)
    assert_close(quantiles(client, x), plain_quantiles(x.float().numpy()), rtol=1e-7)


@pytest.mark.parametrize(
    "arguments",
    [{"num_quantiles": 2}, {"num_quantiles": 15}, {"offset": 0}, {"offset": 0.5}, {"offset": 0.03}],
)
def test_quantile_arguments(client, arguments):
    x = np.random.default_rng(0).uniform(-3e38, 3e38, (3, 3000)).astype(np.float32)
    assert_close(quantiles(client, x, **arguments), plain_quantiles(x.ravel(), **arguments), 1e-7)


ORDERS = {
    "sorted": np.sort,
    "descending": lambda x: -np.sort(x),
    "rows of many scales": lambda x: x * 2.0 ** (np.arange(x.size) // 4096 % 7),
    "a large remainder": lambda x: np.concatenate([x[:4096], x[:4000] + 9]),
    "runs of ties": lambda x: np.arange(x.size) // 8192 - 3.0,
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("dtype", "wanted", "offset"), [(torch.float32, 256, 0), (torch.bfloat16, 16, 0.03)]
)
def test_ordered_data_gets_exact_quantiles(client, order, dtype, wanted, offset):
    x = torch.tensor(ORDERS[order](np.random.default_rng(2).standard_normal(70001))).to(dtype)
    shares = offset + 255 * np.arange(wanted) // (wanted - 1) * (1 - 2 * offset) / 255
    exact = np.sort(x.double().numpy())[np.floor(shares * (len(x) - 1) + 0.5).astype(int)]
    assert_close(quantiles(client, x, num_quantiles=wanted, offset=offset), exact)


@pytest.mark.large
def test_more_chunks_than_tallies(client):
    x = np.random.default_rng(1).standard_normal(1100 * 4096 + 5, np.float32)
    assert_close(quantiles(client, x), plain_quantiles(x), rtol=1e-7)


@pytest.mark.parametrize(("at", "bad"), [(0, np.nan), (5000, -np.inf), (8200, np.nan)])
def test_quantiles_of_what_is_not_finite(client, at, bad):
    x = np.ones(8300, np.float32)
    x[[at, 8299]] = bad
    with pytest.raises(numd.BadArgument, match=f"x: element {at} is (NaN|-inf)"):
        quantiles(client, x)


@pytest.mark.parametrize("count", [0, 255])
def test_quantiles_of_too_few(client, count):
    with pytest.raises(numd.BadArgument, match=f"x has {count} elements.* 256"):
        quantiles(client, np.zeros(count, np.float32))


# ---- The histogram ----


def scatter(client, histogram, rows, columns, values):
    given = {"histogram": histogram, "rows": rows, "columns": columns, "values": values}
    return np.asarray(client.call("histogram_scatter_add", **given)["histogram"])


def scatter_into_one(client, values):
    zeros = np.zeros(len(values), np.int32)
    return scatter(client, np.zeros((1, 1)), zeros, zeros, np.float32(values)).item()


def test_recorded_histogram(client, data):
    theirs = recorded(data, "histogram")
    ours = scatter(client, theirs["h0"], theirs["index1"], theirs["index2"], theirs["src"])
    assert np.linalg.norm(ours - theirs["h"]) <= 1e-5 * np.linalg.norm(theirs["h"])


@pytest.mark.parametrize(
    ("shape", "count", "index_dtype"),
    [
        ((0, 3), 0, np.int32),
        ((2, 3), 0, np.int32),
        ((1, 1), 20001, np.int32),
        ((3, 5), 1, np.int64),
        ((3, 5), 4099, np.uint8),
        ((301, 7), 4099, np.int16),
        ((7, 301), 33, np.int32),
        pytest.param((1, 2), 2**24 + 5, np.int8, marks=pytest.mark.large),
    ],
)
def test_histogram(client, shape, count, index_dtype):
    random = np.random.default_rng(count)
    start = random.standard_normal(shape, np.float32)
    rows, columns = (random.integers(0, max(size, 1), count, index_dtype) for size in shape)
    values = np.ldexp(
        random.standard_normal(count, np.float32), random.integers(-20, 20, count, "i1")
    )
    sums = np.bincount(rows.astype(int) * shape[1] + columns, values, start.size)
    ours = scatter(client, start, rows, columns, values)
    assert ours.dtype == np.float32
    assert_close(ours, start + sums.reshape(shape), rtol=1e-7)
    assert (
        scatter(client, start, rows[::-1], columns[::-1], values[::-1]).tobytes() == ours.tobytes()
    )


@pytest.mark.parametrize(
    "values",
    [
        [1e12, 1.2345, -1e12],
        [3e38, 3e38, -3e38],
        [1e-45] * 7,
        [1] + [1e-9] * 4095,
        [-1.9999999] * 64,
    ],
)
def test_histogram_rounds_once(client, values):
    assert scatter_into_one(client, values) == np.float32(math.fsum(np.float32(values)))


def test_histogram_of_what_is_not_finite(client):
    values = np.float32([np.inf, 1, -np.inf, 1, np.inf, -np.inf, np.nan, np.inf, 3e38, 3e38, 1, 2])
    ours = scatter(client, np.zeros((1, 6)), np.zeros(12, int), np.arange(12) // 2, values)
    np.testing.assert_array_equal(ours, [[np.inf, -np.inf, np.nan, np.nan, np.inf, 3]])


def test_histogram_from_bare_lists(client):
    call = {"histogram": [[0, 0, 0], [0, 0, 1]], "rows": [1, 1, 0], "columns": [2, 2, 1]}
    reply = post(client, "histogram_scatter_add", call | {"values": [0.5, 2, 4]})
    assert reply["histogram"]["data"] == [[0, 4, 0], [0, 0, 3.5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": [0, 2, 2]}, "rows: element 1 is 2, outside the histogram's 2 rows"),
        ({"columns": [0, 0, 3]}, "columns: element 2 is 3, outside the histogram's 3 columns"),
        ({"columns": [-1, 0, 0]}, "columns: element 0 is -1"),
        ({"rows": [0, 2**32, -(2**63)]}, "rows: element 1"),
        ({"rows": [0.0, 1.0, 1.0]}, "rows must be integers"),
        ({"columns": [0, 0]}, r"columns has shape \[2\], but values has \[3\]"),
        ({"histogram": [0.0]}, "histogram must be a matrix"),
        ({"histogram": np.zeros((0, 3))}, "outside the histogram's 0 rows"),
    ],
)
def test_refused_histogram_changes_nothing(client, change, message):
    kept = client.put("h", np.ones((2, 3), np.float32))
    call = {"histogram": kept, "rows": [0, 1, 1], "columns": [0, 1, 2], "values": [1.0, 2.0, 3.0]}
    with pytest.raises(numd.BadArgument, match=message):
        client.call("histogram_scatter_add", **call | change, store={"histogram": "h"})
    assert (client.get("h") == 1).all()


# ---- Percentile clipping ----


def clip_all(client, grads, **arguments):
    """Each step's outputs, with the history kept in the buffer "history"."""
    kept, outputs = None, []
    for step, grad in enumerate(grads, 1):
        given = {"grad": grad, "step": step, "history": kept, **arguments}
        outputs.append(client.call("percentile_clipping", **given, store={"history": "history"}))
        kept = outputs[-1]["history"]
    return outputs


def test_recorded_clipping(client, data):
    theirs = recorded(data, "percentile_clipping")
    ours = clip_all(client, theirs["grads"], percentile=5)
    assert_close([step["gnorm_scale"] for step in ours], theirs["gnorm_scale"], rtol=1e-5)
    assert_close(client.get("history"), theirs["history"], rtol=1e-5)


@pytest.mark.parametrize(("percentile", "dtype"), [(0, "f4"), (50, "f2"), (99, "f8")])
def test_clipping(client, percentile, dtype):
    random = np.random.default_rng(percentile)
    grads = (random.standard_normal((104, 3, 11)) * random.uniform(1, 9, (104, 1, 1))).astype(dtype)
    history = np.empty(100)
    for step, ours in enumerate(clip_all(client, grads, percentile=percentile), 1):
        norm = np.linalg.norm(grads[step - 1].astype(np.float64))
        history[slice(None) if step == 1 else step % 100] = norm
        clip = np.sort(history)[percentile]
        expected = {"gnorm_scale": min(1, clip / norm), "grad_norm": norm, "clip": clip}
        assert_close([ours[key] for key in expected], list(expected.values()), rtol=3e-7)


@pytest.mark.parametrize("zeros", [1, 7, 120])
def test_gradients_of_zeros_set_no_limit(client, zeros):
    norms = [0] * zeros + [2, 8] + [0] * 10 + [2]
    ours = clip_all(client, np.float32(norms)[:, None])
    assert [step["gnorm_scale"] for step in ours] == [0.25 if n == 8 else 1 for n in norms]
    assert [step["clip"] for step in ours] == [0] * zeros + [2] * 13


def test_clipping_an_empty_gradient(client):
    ours = client.call("percentile_clipping", grad=np.zeros(0, np.float32))
    assert (ours["gnorm_scale"], ours["grad_norm"], ours["clip"]) == (1, 0, 0)
    assert ours["history"].tolist() == [0] * 100


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"grad": [1.0, np.inf]}, "grad holds NaN or an infinity"),
        ({"step": 2}, "step 2 needs the history"),
        ({"history": np.ones(100)}, "needs the argument step"),
        ({"history": np.ones(99), "step": 2}, r"must have shape \[100\]"),
        ({"history": np.full(100, np.nan), "step": 2}, "no squared norm"),
        ({"percentile": 100}, "maximum of 99"),
    ],
)
def test_refused_clipping(client, given, message):
    with pytest.raises((numd.BadArgument, numd.NonFiniteGradient), match=message):
        client.call("percentile_clipping", **{"grad": [1.0]} | given)
