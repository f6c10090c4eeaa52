"""Statistics and both schemes of int8 quantization, against NumPy and bitsandbytes' outputs."""

import threading

import numd
import numpy as np
import pytest
import torch
from int8_rules import FLOATS, assert_same, encode, normal, recorded, split, vectorwise
from numd.torch._mapper import Mapper
from plain_json import post

SHAPES = [(0, 5), (5, 0), (0, 2, 3), (1, 1), (70, 1), (1, 8), (35, 264), (2, 3, 33, 7), (3, 2051)]


def with_outliers(shape, dtype):
    x = normal(*shape).mul(2.5).to(dtype)
    if x.numel() > 8:
        x[..., 0, :] = 0
        x[..., -1, -1] = -6
    return x


def check_every_op(client, x, threshold):
    inliers, outliers = split(x, threshold)
    (q, row_absmax), (q_col, col_absmax) = encode(inliers, -1), encode(inliers, -2)
    maxima = dict(row_absmax=row_absmax, col_absmax=col_absmax)
    flat = np.flatnonzero(outliers)
    rows, columns = np.divmod(flat, max(x.shape[-1], 1))
    triples = dict(
        rows=rows.astype(np.int32), columns=columns.astype(np.int32), values=x.flatten()[flat]
    )
    names = ("q", "row_absmax", "outlier_columns")
    for op, settings, expected in [
        ("int8_statistics", {}, maxima | dict(row_outliers=outliers.sum(-1))),
        ("int8_quantize", {}, dict(zip(names, vectorwise(x, threshold), strict=True))),
        ("int8_quantize", dict(scheme="double"), maxima | triples | dict(q=q, q_col=q_col)),
    ]:
        ours = client.call(op, x=x, threshold=threshold, **settings)
        assert ours.keys() == expected.keys()
        for name, value in expected.items():
            assert_same(ours[name], value)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_output_is_exact(client, shape, dtype):
    for threshold in (0, 6):
        check_every_op(client, with_outliers(shape, dtype), threshold)


@pytest.mark.parametrize("shape", [(9, 1023), (8, 32761), (3, 32767), (2, 32768), (2, 40001)])
def test_long_rows(client, shape):
    check_every_op(client, with_outliers(shape, torch.float16), 6)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1100, 2056), (3, 2**20 + 1)])
def test_many_tiles(client, shape):
    check_every_op(client, with_outliers(shape, torch.bfloat16), 6)


def test_everything_may_be_an_outlier(client):
    check_every_op(client, normal(67, 90) + 10, 1)
    found = client.call("int8_statistics", x=torch.tensor([0, 1e-45, 1]), threshold=1e-300)
    assert found["row_outliers"] == 2


def test_a_bare_vector_is_one_row_and_ties_go_to_even(client):
    reply = post(client, "int8_quantize", {"x": [127, 0.5, 1.5, -2.5, -126.5]})
    assert reply["q"] == {"dtype": "i8", "shape": [5], "data": [127, 0, 2, -2, -126]}
    assert reply["row_absmax"] == {"dtype": "f32", "shape": [], "data": 127}


@pytest.mark.parametrize("shape", [(0,), (5,), (1, 5), (2, 0, 5)])
def test_codes_of_any_shape_come_back(client, shape):
    x = normal(*shape).numpy()
    found = client.call("int8_quantize", x=x, scheme="double")
    for q, name in [("q", "row_absmax"), ("q_col", "col_absmax")]:
        back = client.call("int8_dequantize", q=found[q], **{name: found[name]})["x"]
        np.testing.assert_allclose(back, x, atol=abs(x).max(initial=0) / 250, strict=True)


@pytest.mark.parametrize("absmax", [1e-45, 1e-41, 1.2e-38, 3e-37, 1e-19, 1e30, 3.4028234e38])
def test_tiny_and_huge_values_come_back(client, absmax):
    x = (np.linspace(-1, 1, 41) * np.array([[absmax], [absmax / 3]])).astype(np.float32)
    found = client.call("int8_quantize", x=x, scheme="double")
    for q, name, axis in [("q", "row_absmax", 1), ("q_col", "col_absmax", 0)]:
        step = abs(x.astype(float)).max(axis, keepdims=True) / 127
        assert (abs(found[q] * step - x) <= 0.5001 * step).all()
        y = client.call("int8_dequantize", q=found[q], **{name: found[name]})["x"]
        assert (abs(y.astype(float) - x) <= 0.5001 * step + 2.0**-143).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_the_first_element_that_is_not_finite_is_named(client, dtype, value, word):
    x, kept = normal(40, 50).to(dtype), client.put("kept", np.arange(3))
    x[7, 3] = x[7, 5] = x[39, 49] = value
    layer = dict(q=np.ones((2, 50), np.int8), row_absmax=np.ones(2))
    for op, given in [
        ("int8_statistics", {}),
        ("int8_quantize", {}),
        ("int8_quantize", dict(scheme="double")),
        ("linear_int8", layer),
    ]:
        for threshold in (0, 6):
            with pytest.raises(numd.BadArgument, match=f"x: element 353 is {word}, but must be"):
                client.call(op, x=x, threshold=threshold, store=kept, **given)
    assert_same(client.get(kept), np.arange(3))


def test_refusals(client):
    with pytest.raises(numd.BadArgument, match="at least one dimension"):
        client.call("int8_quantize", x=np.array(1.0))
    with pytest.raises(numd.BadArgument, match="threshold"):
        client.call("int8_quantize", x=np.ones(2), threshold=-1)
    with pytest.raises(numd.BadArgument, match="no output q_col"):
        client.call("int8_quantize", x=np.ones(2), store={"q_col": "q"})


def test_a_vast_empty_input_costs_nothing(client):
    x = client.zeros("x", (0, 2**50), "f16")
    found = client.call("int8_quantize", x=x, threshold=6, store="q")
    assert found["row_absmax"].shape == found["outlier_columns"].shape == (0,)


def test_outliers_stay_in_bounds_while_a_mapped_input_changes(client):
    x = client.zeros("x", (8, 2500), "f32", mappable=True)
    device = torch.device("cuda:0" if client.mapping(x).kind == "cuda_vmm" else "cpu")
    memory = Mapper(client, device).map("x", torch.float32, torch.Size(x.shape))
    done = threading.Event()

    def flicker():
        while not done.wait(1e-5):
            memory.neg_().add_(9)

    writer = threading.Thread(target=flicker)
    writer.start()
    try:
        for _ in range(20):
            found = client.call("int8_quantize", x=x, threshold=6, scheme="double")
            assert np.isin(found["rows"], range(8)).all()
            assert np.isin(found["columns"], range(2500)).all()
            assert np.isin(found["values"], [-9, 0, 9]).all()
            columns = client.call("int8_quantize", x=x, threshold=6)["outlier_columns"]
            assert_same(columns, np.intersect1d(columns, range(2500)))
    finally:
        done.set()
        writer.join()


def assert_codes_agree(ours, theirs):
    difference = (ours.int() - theirs.int()).abs()
    assert difference.max() <= 1
    assert difference.float().mean() <= 0.003


@pytest.mark.parametrize(("name", "threshold"), [("int8_plain", 0), ("int8_outliers", 6)])
def test_recorded_vectorwise(client, data, name, threshold):
    case = recorded(data, name)
    weight = client.call("int8_quantize", x=case["w"])
    found = client.call("int8_quantize", x=case["x"], threshold=threshold)
    for ours, prefix in [(weight, "w"), (found, "x")]:
        assert_codes_agree(ours["q"], case[f"{prefix}_q"])
        assert_same(ours["row_absmax"], case[f"{prefix}_absmax"])
    assert_same(found["outlier_columns"], case.get("outlier_cols", torch.arange(0)))


def test_recorded_double(client, data):
    case = recorded(data, "int8_double_quant")
    found = client.call("int8_quantize", x=case["x"], threshold=6, scheme="double")
    for name in ("row_absmax", "col_absmax"):
        assert_same(found[name], case[name])
    for ours, theirs in [("rows", "coo_row"), ("columns", "coo_col"), ("values", "coo_val")]:
        assert_same(found[ours], case[theirs])
    assert_codes_agree(found["q"], case["q_row"])
    assert_codes_agree(found["q_col"], case["q_col"] * (case["x"].abs() < 6))


@pytest.mark.large
def test_past_2_to_the_31(client, daemon):
    if daemon.backend != "cuda":
        pytest.skip("it takes 10 GiB")
    rows, width = 2**19 + 1, 4096
    x, pattern = client.zeros("x", (rows, width), "f16"), dict(topk_block=width, k=2)
    values = np.zeros((rows, 2), np.float16)
    values[-1] = 2, 9
    picked = np.array([5, 4095])
    indices = np.tile(picked, (rows, 1))
    client.call("sparse_scatter", x=x, indices=indices, values=values, store=x, **pattern)
    expected = np.zeros((rows, 2), np.int8)
    expected[-1, 0] = 127
    for scheme, listed in [("vectorwise", "outlier_columns"), ("double", "columns")]:
        store = {"q": "q"} | ({"q_col": "q_col"} if scheme == "double" else {})
        found = client.call("int8_quantize", x=x, threshold=6, scheme=scheme, store=store)
        assert found[listed].tolist() == [4095]
        assert_same(client.call("int8_columns", a=found["q"], indices=picked)["values"], expected)
    assert found["rows"].tolist() == [rows - 1]
    layer = dict(q=np.full((1, width), 127, np.int8), row_absmax=np.ones(1))
    assert_same(client.call("linear_int8", x=x, **layer)["y"], values.sum(1, keepdims=True))
