"""quantize and dequantize, against bitsandbytes: its outputs recorded on a GPU, and the library."""

import json

import bitsandbytes.functional as bnb
import blockwise_rules as rules
import numpy as np
import pytest
import safetensors
import torch
from test_quantize_ops import DTYPES, assert_same, dequantize, each_dtype, each_format


def recorded(data, name):
    with safetensors.safe_open(data / f"vectors/bitsandbytes/{name}.safetensors", "pt") as file:
        names = file.keys()
        return json.loads(file.metadata()["case"]), {n: file.get_tensor(n) for n in names}


def assert_codes_agree(ours, theirs, format, compared, share=0.003):
    """The library rounds otherwise, so an element on a border may be one level off."""
    values = rules.VALUES[format]
    level_of = np.searchsorted(np.unique(values), values)
    ours, theirs = (
        level_of[rules.unpack(q.flatten().numpy(), format, len(compared))][compared]
        for q in (ours, theirs)
    )
    assert abs(ours - theirs).max() <= 1
    assert (ours != theirs).mean() <= share


def assert_within_a_unit(ours, theirs):
    unit = torch.finfo(theirs.dtype)
    close = dict(rtol=max(unit.eps, 3e-7), atol=unit.eps * unit.smallest_normal)
    torch.testing.assert_close(ours, theirs, **close)


# ---- Recorded ----


def test_recorded_values(client, data):
    _, theirs = recorded(data, "code_books")
    ours = dequantize(client, q=torch.arange(256), scaling="none")
    assert_within_a_unit(ours, theirs["dynamic_signed"])
    for format in ("nf4", "fp4"):
        q = torch.arange(0x01, 0x100, 0x22, dtype=torch.uint8)
        assert_same(dequantize(client, q=q, format=format, scaling="none"), theirs[format])


def test_recorded_book(client, data):
    _, theirs = recorded(data, "code_book_quantize")
    given = dict(code=theirs["code"], scaling="none")
    assert_same(client.call("quantize", x=theirs["x"], **given)["q"], theirs["codes"])
    assert_same(dequantize(client, q=theirs["codes"], **given), theirs["y"])


@each_format
@each_dtype
def test_recorded_blocks(client, data, format, name):
    case, theirs = recorded(data, f"blockwise_{format}_{name}")
    given = dict(format=format, block_size=case["blocksize"])
    ours = client.call("quantize", x=theirs["x"], **given)
    zeros = np.isin(np.arange(case["n"]) // case["blocksize"], case["zero_blocks"])
    assert_same(ours["absmax"], theirs["absmax"])
    assert_codes_agree(ours["q"], theirs["codes"], format, ~zeros)

    given |= dict(absmax=theirs["absmax"], out_shape=(case["n"],), out_dtype=name)
    y = dequantize(client, q=theirs["codes"], **given)
    (assert_within_a_unit if format == "dynamic8" else assert_same)(y, theirs["y"])


def test_recorded_checkpoint(client, data):
    _, file = recorded(data, "checkpoint_nf4_nested")
    theirs = {key.removeprefix("layer.weight."): tensor for key, tensor in file.items()}
    state = json.loads(bytes(theirs["quant_state.bitsandbytes__nf4"]))
    x, q = file["x"], file["layer.weight"]
    ours = client.call("quantize", x=x, format="nf4", nested=True)
    assert_codes_agree(ours["q"], q, "nf4", np.full(x.numel(), True))
    assert_codes_agree(ours["absmax"], theirs["absmax"], "dynamic8", np.full(288, True))
    assert ours["nested_offset"].item() == pytest.approx(state["nested_offset"], rel=1e-6)
    torch.testing.assert_close(ours["nested_absmax"], theirs["nested_absmax"], rtol=1e-6, atol=0)

    y = dequantize(
        client,
        q=q,
        absmax=theirs["absmax"],
        code=theirs["quant_map"],
        nested_absmax=theirs["nested_absmax"],
        nested_offset=state["nested_offset"],
        nested_code=theirs["nested_quant_map"],
        format=state["quant_type"],
        block_size=state["blocksize"],
        out_shape=state["shape"],
        out_dtype=state["dtype"],
    )
    assert_same(y, file["y"])


# ---- The library itself ----

# Beside a GPU it loads its CUDA build, whose CPU code rounds f16 ties up, unlike its other kernels.
THEIR_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def uncompiled():
    """The library would have torch compile a kernel for each case, which takes seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def their_quantize(x, format, block, nested):
    x = x.to(THEIR_DEVICE)
    if format == "dynamic8":
        return bnb.quantize_blockwise(x, blocksize=block, nested=nested)
    return bnb.quantize_4bit(x, blocksize=block, compress_statistics=nested, quant_type=format)


def their_dequantize(q, state):
    decode = bnb.dequantize_4bit if state.quant_type else bnb.dequantize_blockwise
    return decode(q.to(THEIR_DEVICE), state).cpu()


def their_state(parts, x, format, block):
    """The library's description of what numd made of x."""
    parts = {name: part.to(THEIR_DEVICE) for name, part in parts.items()}
    book, code = (
        torch.tensor(v, device=THEIR_DEVICE) for v in (rules.DYNAMIC, rules.VALUES[format])
    )
    state = dict(code=code, blocksize=block, dtype=x.dtype)
    if format != "dynamic8":
        state |= dict(quant_type=format, shape=x.shape)
    if "nested_absmax" in parts:
        inner = dict(code=book, blocksize=block if format == "dynamic8" else 256)
        state2 = bnb.QuantState(parts["nested_absmax"], dtype=torch.float32, **inner)
        state |= dict(offset=parts["nested_offset"], state2=state2)
    return bnb.QuantState(parts["absmax"], **state)


@each_format
@each_dtype
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "block"), [((80, 256), 64), ((33, 77), 256)])
def test_weights_move_both_ways(client, format, name, nested, shape, block):
    torch.manual_seed(0)
    x = (torch.randn(shape) * torch.linspace(0.5, 2, shape[0])[:, None]).to(DTYPES[name])
    given = dict(format=format, block_size=block)
    ours = client.call("quantize", x=x, nested=nested, **given)
    given |= dict(out_shape=shape, out_dtype=name)
    y = dequantize(client, **ours, **given)
    q = ours["q"] if format == "dynamic8" else ours["q"].view(-1, 1)
    assert_same(y, their_dequantize(q, their_state(ours, x, format, block)))
    assert (y - x).norm() < {"dynamic8": 0.02, "nf4": 0.11, "fp4": 0.14}[format] * x.norm()

    q, state = their_quantize(x, format, block, nested)
    given |= dict(q=q, absmax=state.absmax, code=state.code)
    if nested:
        inner = state.state2
        given |= dict(
            nested_absmax=inner.absmax, nested_code=inner.code, nested_offset=state.offset
        )
    assert_same(dequantize(client, **given).cpu(), their_dequantize(q, state))
