"""Int8 products, dequantization and LLM.int8, against 64-bit NumPy and bitsandbytes' outputs."""

import itertools

import numd
import numpy as np
import pytest
import torch
from int8_rules import FLOATS, assert_same, codes, normal, recorded, vectorwise
from plain_json import post

large = pytest.mark.large
SIZES = [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (1, 40, 64), (5, 7, 3), (131, 137, 45)]
SIZES += [(16, 24, 32), (6, 5, 2100), pytest.param(300, 264, 1040, marks=large)]


def exact(a, b):
    """float64 holds these sums exactly, and NumPy multiplies it quickly."""
    return (a.astype(float) @ b.astype(float)).astype(np.int32)


def saturated(sums, scale):
    return np.rint(sums.astype(np.float32) * scale).clip(-128, 127).astype(np.int8)


def assert_rounded(ours, expected, magnitude, dtype):
    """Within one rounding to dtype, and f32's error in terms that add up to magnitude."""
    assert (ours.dtype, ours.shape) == (dtype, expected.shape)
    limits = torch.finfo(dtype)
    bound = limits.eps / 2 * np.maximum(abs(expected), limits.tiny) + 1e-6 * magnitude
    assert (abs(ours.double().numpy() - expected) <= bound).all()


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_products_are_exact_in_every_orientation(client, m, n, k):
    a, b = codes(m, k), codes(k, n, seed=1)
    for turn_a, turn_b in itertools.product([False, True], repeat=2):
        given = dict(a=a.T.copy() if turn_a else a, b=b.T.copy() if turn_b else b)
        ours = client.call("int8_matmul", transpose_a=turn_a, transpose_b=turn_b, **given)
        assert_same(ours["y"], exact(a, b))


@pytest.mark.parametrize("batch", [(0,), (1,), (2, 3), pytest.param((1030,), marks=large)])
@pytest.mark.parametrize(("m", "n", "k"), [(5, 3, 7), (9, 8, 16)])
@pytest.mark.parametrize("shared", [False, True])
def test_batches(client, batch, m, n, k, shared):
    a, b = codes(*batch, m, k), codes(*(() if shared else batch), k, n, seed=1)
    turned = dict(a=a.swapaxes(-1, -2).copy(), b=b.swapaxes(-1, -2).copy())
    assert_same(client.call("int8_matmul", a=a, b=b)["y"], exact(a, b))
    ours = client.call("int8_matmul", transpose_a=True, transpose_b=True, **turned)
    assert_same(ours["y"], exact(a, b))
    for shape in [(m,), (*batch, m)]:
        scale = normal(*shape).numpy() / 200
        ours = client.call("int8_matmul", a=a, b=b, row_scale=scale)
        assert_same(ours["y"], saturated(exact(a, b), scale[..., None]))


def test_int8_output_rounds_to_even_and_saturates(client):
    given = {"a": [[1], [1], [100]], "b": [[1, 3, 5, -3, 0]]}
    scaled = post(client, "int8_matmul", given | {"row_scale": [0.5, 3e38, 0]})["y"]
    assert scaled["data"] == [[0, 2, 2, -2, 0], [127, 127, 127, -128, 0], [0] * 5]
    plain = post(client, "int8_matmul", given | {"out_dtype": "i8"})["y"]
    assert (plain["dtype"], plain["data"][2]) == ("i8", [100, 127, 127, -128, 0])


def test_the_longest_sum_fits_and_a_longer_is_refused(client):
    a = np.full((1, 131072), -128, np.int8)
    ours = client.call("int8_matmul", a=a[:, 1:], b=a[:, 1:], transpose_b=True)
    assert ours["y"].tolist() == [[131071 * 128 * 128]]
    with pytest.raises(numd.TooLarge, match=r"131072.*overflow i32"):
        client.call("int8_matmul", a=a, b=a, transpose_b=True)
    with pytest.raises(numd.TooLarge, match=r"131072.*overflow i32"):
        client.call("linear_int8", x=a.astype(np.float32), q=a, row_absmax=np.ones(1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (1, 1), (130, 136), (2, 3, 5, 67)])
def test_dequantize(client, shape, dtype):
    rows, columns = normal(*shape[:-1]).abs(), normal(*shape[:-2], shape[-1], seed=1).abs()
    bias, name = normal(shape[-1], seed=2).to(dtype), str(dtype).removeprefix("torch.")
    by_row, by_column = rows.double().numpy()[..., None], columns.double().numpy()[..., None, :]
    for q, given, scale in [
        (codes(*shape), dict(row_absmax=rows), by_row / 127),
        (codes(*shape), dict(col_absmax=columns, bias=bias), by_column / 127),
        (
            codes(*shape).astype(np.int32) * 70001,
            dict(row_absmax=rows, col_absmax=columns, bias=bias),
            by_row * by_column / 127**2,
        ),
    ]:
        ours = client.call("int8_dequantize", q=torch.from_numpy(q), out_dtype=name, **given)
        added = bias.double().numpy() if "bias" in given else 0
        assert_rounded(ours["x"], q * scale + added, abs(q * scale) + abs(added), dtype)


def test_extreme_scales_cancel_and_never_make_nan(client):
    scales = dict(row_absmax=np.float32([3e38]), col_absmax=np.float32([1e-30, 3e38, 3e38]))
    ours = client.call("int8_dequantize", q=np.int32([[127**2 * 1000, 0, -1]]), **scales)
    np.testing.assert_allclose(ours["x"], [[3e11, 0, -np.inf]], rtol=1e-6)


def check_layer(client, x, n, threshold, biased=True):
    w, w_absmax = codes(n, x.shape[-1]), normal(n, seed=1).abs()
    bias = normal(n, seed=2).to(x.dtype) * biased
    given = dict(bias=bias) if biased else {}
    ours = client.call("linear_int8", x=x, q=w, row_absmax=w_absmax, threshold=threshold, **given)

    q, absmax, columns = vectorwise(x, threshold)
    weight = w.T * w_absmax.double().numpy() / 127
    seen = q * absmax[..., None].astype(float) / 127
    seen[..., columns] = x.double().numpy()[..., columns]
    added = bias.double().numpy()
    assert_rounded(ours["y"], seen @ weight + added, abs(seen) @ abs(weight) + abs(added), x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_linear_int8(client, m, n, k, dtype):
    x = normal(m, k)
    x[m // 2 :: 3, k // 2 :: 20] *= 30
    x[1:2] = 0
    check_layer(client, x.to(dtype), n, threshold=6)
    check_layer(client, x.to(dtype), n, threshold=0, biased=False)


@pytest.mark.parametrize("shape", [(100,), (2, 3, 100)])
@pytest.mark.parametrize("threshold", [1e-9, 1.5, 100])
def test_linear_int8_with_all_some_or_no_columns_as_outliers(client, shape, threshold):
    check_layer(client, normal(*shape), 9, threshold)


@large
def test_results_of_several_panels(client):
    m, n, k = 4200, 4104, 16
    a, b = codes(m, k), codes(n, k, seed=1)
    sums, scale = exact(a, b.T), normal(m).numpy() / 300
    assert np.array_equal(client.call("int8_matmul", a=a, b=b, transpose_b=True)["y"], sums)
    ours = client.call("int8_matmul", a=a, b=b[1:], transpose_b=True, row_scale=scale)
    assert np.array_equal(ours["y"], saturated(sums[:, 1:], scale[:, None]))
    ours = client.call("int8_dequantize", q=sums, row_absmax=scale)
    assert np.allclose(ours["x"], sums * (scale[:, None] / 127), rtol=1e-6, atol=0)
    check_layer(client, normal(m, k).half(), n, threshold=3.8)


@pytest.mark.parametrize(("name", "threshold"), [("int8_plain", 0), ("int8_outliers", 6)])
def test_recorded_layers(client, data, name, threshold):
    case = recorded(data, name)
    sums = client.call("int8_matmul", a=case["x_q"], b=case["w_q"], transpose_b=True)["y"]
    assert_same(sums, case["acc"])
    scales = dict(row_absmax=case["x_absmax"], col_absmax=case["w_absmax"], bias=case["bias"])
    layer = dict(x=case["x"], q=case["w_q"], row_absmax=case["w_absmax"], bias=case["bias"])
    for ours, theirs in [
        (client.call("int8_dequantize", q=sums, out_dtype="f16", **scales)["x"], case["y_dequant"]),
        (client.call("linear_int8", threshold=threshold, **layer)["y"], case["y"]),
    ]:
        assert (ours.double() - theirs.double()).norm() <= 2e-3 * theirs.double().norm()


def test_recorded_int8_output(client, data):
    case = recorded(data, "int8_to_int8")
    ours = client.call("int8_matmul", a=case["a"], b=case["b"], transpose_b=True, out_dtype="i8")
    assert_same(ours["y"], case["y_unscaled"])


CALLS = {
    "int8_matmul": dict(a=codes(2, 3), b=codes(3, 4)),
    "int8_dequantize": dict(q=codes(2, 3), row_absmax=np.ones(2)),
    "linear_int8": dict(x=np.ones((2, 3)), q=codes(4, 3), row_absmax=np.ones(4)),
}


@pytest.mark.parametrize(
    ("op", "change", "words"),
    [
        ("int8_matmul", dict(a=codes(3)), "a must be a matrix"),
        ("int8_matmul", dict(transpose_b=True), "a has 3 columns, but b has 4 columns"),
        ("int8_matmul", dict(b=codes(2, 3, 4)), r"b has batch dimensions \[2\]"),
        ("int8_matmul", dict(a=np.ones((2, 3))), "a must be integers, not f64"),
        ("int8_matmul", dict(b=np.full((3, 4), 128)), "b: element 0 is 128"),
        ("int8_matmul", dict(out_dtype="f32"), "must be i32 or i8"),
        ("int8_matmul", dict(row_scale=np.ones(2), out_dtype="i32"), "must be i8 with row_scale"),
        ("int8_matmul", dict(row_scale=np.ones(4)), r"row_scale has shape \[4\]"),
        ("int8_matmul", dict(row_scale=np.array([1, np.inf])), "row_scale: element 1 is inf"),
        ("int8_dequantize", dict(row_absmax=None), "needs row_absmax, col_absmax or both"),
        ("int8_dequantize", dict(bias=np.ones((2, 3))), r"bias has shape \[2, 3\]"),
        ("int8_dequantize", dict(out_dtype="i8"), "must be f32, f16 or bf16"),
        ("linear_int8", dict(q=codes(3, 4)), r"must be \[n, 3\]"),
        ("linear_int8", dict(q=np.ones((4, 3), np.float16)), "q must be integers"),
        (
            "linear_int8",
            dict(row_absmax=np.ones(3)),
            r"row_absmax has shape \[3\], but must have \[4\]",
        ),
    ],
)
def test_refusals(client, op, change, words):
    with pytest.raises(numd.BadArgument, match=words):
        client.call(op, **CALLS[op] | change)


def test_empty_operands_cannot_ask_for_a_boundless_result(client):
    for side, refusal in [(2**24, numd.QuotaExceeded), (2**40, numd.TooLarge)]:
        a = client.zeros("a", (side, 0), "i8")
        with pytest.raises(refusal):
            client.call("int8_matmul", a=a, b=a, transpose_b=True, store="y")
