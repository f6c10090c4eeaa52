"""The four-bit quantizer, against ista-daslab-optimizers' recorded outputs and against NumPy."""

import json
import urllib.request

import numd
import numpy as np
import pytest
import safetensors
import torch
from plain_json import post

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def quantize(client, x, **arguments):
    return client.call("minmax4_quantize", x=x, **arguments)


def dequantize(client, **given):
    return client.call("minmax4_dequantize", **given)["x"]


@pytest.mark.parametrize("name", ["quant4_exact", "quant4_odd"])
def test_recorded_outputs(client, data, name):
    with safetensors.safe_open(data / f"vectors/ista/{name}.safetensors", "pt") as file:
        names = file.keys()
        case, theirs = json.loads(file.metadata()["case"]), {n: file.get_tensor(n) for n in names}
    block = {"quant_block": case["quant_block"]}
    parts = quantize(client, theirs["x"], **block)
    assert_same(parts, {key: theirs[key] for key in ("codes", "lo", "hi")})
    decoded = dequantize(client, **parts, **block, out_shape=theirs["x"].shape, out_dtype="bf16")
    assert_same(decoded, theirs["decoded"])
    added = dequantize(client, **parts, **block, addend=theirs["y0"], alpha=case["alpha"])
    assert_same(added, theirs["y"])


def down_to_bf16(x):
    nearest = x.bfloat16()
    return nearest.where(nearest <= x, nearest.nextafter(torch.tensor(-torch.inf).bfloat16()))


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize(
    ("shape", "block"),
    [((), 64), ((9,), 1), ((4, 64), 64), ((1001,), 7), ((3, 333), 2**62), ((20001,), 9999)],
)
def test_against_float64(client, shape, block, name):
    torch.manual_seed(0)
    x, addend = torch.randn(2, *shape).to(DTYPES[name])
    parts = quantize(client, x, quant_block=block)
    blocks = x.float().flatten().split(min(block, x.numel()))
    assert_same(parts["lo"], down_to_bf16(torch.stack([each.min() for each in blocks])))
    assert_same(parts["hi"], -down_to_bf16(torch.stack([-each.max() for each in blocks])))

    lo, hi = (parts[key].double().numpy()[np.arange(x.numel()) // block] for key in ("lo", "hi"))
    halves = np.stack(np.divmod(parts["codes"].numpy(), 16), 1).flatten()
    assert len(halves) == x.numel() + x.numel() % 2 and not halves[x.numel() :].any()
    decoded = lo + halves[: x.numel()] * (hi - lo) / 15
    assert (abs(decoded - x.double().flatten().numpy()) <= (hi - lo) / 30 * (1 + 1e-5)).all()

    decoded = torch.from_numpy(decoded).view(shape)
    close = dict(rtol=0, atol=8 * torch.finfo(x.dtype).eps)
    ours = dequantize(client, **parts, quant_block=block, out_shape=shape, out_dtype=name)
    torch.testing.assert_close(ours, decoded.to(x.dtype), **close)
    ours = dequantize(client, **parts, quant_block=block, addend=addend, alpha=-0.3)
    torch.testing.assert_close(ours, (addend - 0.3 * decoded).to(x.dtype), **close)


def test_constant_blocks_are_exact(client):
    x = torch.tensor([0, 0, 0, -2.5, -2.5, -2.5])
    parts = quantize(client, x, quant_block=3)
    assert parts["codes"].tolist() == [0, 0, 0]
    assert_same(dequantize(client, **parts, quant_block=3), x)


def test_empty(client):
    parts = quantize(client, np.zeros((3, 0)))
    assert [part.shape for part in parts.values()] == [(0,)] * 3
    assert dequantize(client, **parts, out_shape=(3, 0)).shape == (3, 0)


def test_adding_into_a_buffer(client):
    y = client.put("y", np.ones(3, np.float32))
    parts = quantize(client, [0, 15, 4], store={key: key for key in ("codes", "lo", "hi")})
    dequantize(client, **parts, addend=y, alpha=2, store=y)
    assert client.get(y).tolist() == [1, 31, 9]
    assert dequantize(client, **parts, addend=y, out_dtype="f16").dtype == np.float16


def test_plain_json(client):
    parts = post(client, "minmax4_quantize", {"x": [[0, 15, 4.4]]})
    assert parts["codes"] == {"dtype": "u8", "shape": [2], "data": [0x0F, 0x40]}
    bare = {key: part["data"] for key, part in parts.items()}
    for given in (parts, bare | {"addend": None}):
        x = post(client, "minmax4_dequantize", given | {"out_shape": [3, 1], "out_dtype": "f16"})
        assert x == {"x": {"dtype": "f16", "shape": [3, 1], "data": [[0], [15], [4]]}}
    for change in ({"out_shape": [-1]}, {"out_shape": 3.5}, {"out_dtype": 32}):
        refusal = post(client, "minmax4_dequantize", bare | change)["error"]
        assert refusal["message"].startswith(*change)


def test_the_table_says_what_may_be_left_out(client):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{client.url}/v1/ops"
    ) as reply:
        ops = {op["name"]: op for op in json.load(reply)["ops"]}
    op = ops["minmax4_dequantize"]
    assert [port["name"] for port in op["inputs"] if port["optional"]] == ["addend"]
    assert [(row["type"], row["default"], row.get("required")) for row in op["arguments"]] == [
        ("integer", 100000, None),
        ("number", 1, None),
        ("array", None, None),
        ("string", None, None),
    ]
    required = [row["name"] for row in ops["block_topk"]["arguments"] if row.get("required")]
    assert required == ["topk_block"]


@pytest.mark.parametrize(
    ("x", "block", "words"),
    [
        ([0, 1, np.nan, np.nan], 2, "x: element 2 is NaN"),
        ([0, -np.inf], 2, "x: element 1 is -inf"),
        ([3.4e38], 2, "x: element 0 is 3.*finite in bf16"),
        ([1], 0, "quant_block: 0 is below"),
        ([1], 2**64, "quant_block"),
    ],
)
def test_quantize_refusals(client, x, block, words):
    with pytest.raises(numd.BadArgument, match=words):
        quantize(client, x, quant_block=block)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(hi=None), "input hi is missing"),
        (dict(out_shape=(5,)), r"codes has shape \[2\] and must have \[3\]"),
        (dict(out_shape=(2**40,)), "codes has shape"),
        (dict(quant_block=2), r"lo has shape \[1\] and must have \[2\]"),
        (dict(hi=[1, 2]), "hi has shape"),
        (dict(codes=[1, 256]), "codes: element 1 is 256"),
        (dict(codes=[1.0, 2.0]), "codes must be integers"),
        (dict(out_dtype="u8"), "out_dtype must be"),
        (dict(addend=np.ones(4), out_shape=(2, 2)), r"addend has shape \[4\]"),
        (dict(alpha=1e39), "alpha.*above"),
    ],
)
def test_dequantize_refusals(client, change, words):
    with pytest.raises(numd.BadArgument, match=words):
        dequantize(client, **{"codes": [1, 2], "lo": [0], "hi": [1], **change})
