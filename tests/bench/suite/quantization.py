"""The cases of quantization, linear layers and the int8 ops, beside bitsandbytes where it has them.

Extents of layers are multiples of 64, as they are in models.
"""

from functools import partial

import bitsandbytes as bnb
import torch
from bitsandbytes import functional

from .draws import Draw
from .problems import Call, Cases, Tensors

BitsandbytesCall = partial(Call, library="bitsandbytes")
CODE_TOLERANCE = 0.05  # An element on a border may take the neighbouring code.
HALF_TOLERANCE = 1e-2
OUTLIER_THRESHOLD = 6.0
QUANTIZERS = {
    "dynamic8": (functional.quantize_blockwise, functional.dequantize_blockwise),
    "nf4": (partial(functional.quantize_4bit, quant_type="nf4"), functional.dequantize_4bit),
}


def weights(draw: Draw) -> torch.Tensor:
    return draw.normal(draw.extent("count", draw.elements, multiple=64), dtype=torch.bfloat16)


def quantize(draw: Draw, format: str) -> Call:
    def peer(x: torch.Tensor) -> Tensors:
        q, state = QUANTIZERS[format][0](x)
        return {"q": q, "absmax": state.absmax}

    inputs = {"x": weights(draw)}
    return BitsandbytesCall(inputs, peer, {"format": format}, tolerance=CODE_TOLERANCE)


def dequantize(draw: Draw, format: str) -> Call:
    encode, decode = QUANTIZERS[format]
    x = weights(draw)
    q, state = encode(x)

    def peer(q: torch.Tensor, absmax: torch.Tensor) -> Tensors:
        state.absmax = absmax
        return {"x": decode(q, state)}

    arguments = {"format": format, "out_shape": list(x.shape), "out_dtype": "bf16"}
    inputs = {"q": q, "absmax": state.absmax}
    return BitsandbytesCall(inputs, peer, arguments, tolerance=HALF_TOLERANCE)


def layer(draw: Draw, rows: tuple[int, int], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """x and a weight. x has no more rows than the weight has."""
    n, k = draw.sides("n", "k", multiple=64)
    x = draw.normal(draw.extent("rows", *(min(each, n) for each in rows)), k).clamp_(-5, 5)
    return x.to(dtype), (draw.normal(n, k) / k**0.5).to(dtype)


def linear(draw: Draw, rows: tuple[int, int], dtype: torch.dtype = torch.bfloat16) -> Call:
    x, weight = layer(draw, rows, dtype)
    return Call(
        {"x": x, "weight": weight},
        lambda x, weight: {"y": torch.nn.functional.linear(x, weight)},
        tolerance=HALF_TOLERANCE,
        kept={"weight"},
    )


def linear_4bit(draw: Draw, rows: tuple[int, int]) -> Call:
    x, weight = layer(draw, rows, torch.bfloat16)
    q, state = functional.quantize_4bit(weight, quant_type="nf4")
    return BitsandbytesCall(
        {"x": x, "q": q, "absmax": state.absmax},
        lambda x, q, absmax: {"y": bnb.matmul_4bit(x, q.t(), state)},
        {"out_features": len(weight)},
        tolerance=HALF_TOLERANCE,
        kept={"q", "absmax"},
    )


def activations(draw: Draw) -> torch.Tensor:
    return draw.normal(*draw.sides("rows", "columns", multiple=64), dtype=torch.float16)


def codes(draw: Draw, *shape: int) -> torch.Tensor:
    return draw.integers(-127, 128, *shape, dtype=torch.int8)


def int8_statistics(draw: Draw) -> Call:
    def peer(x: torch.Tensor) -> Tensors:
        magnitudes = x.abs()
        return {"row_absmax": magnitudes.amax(1), "col_absmax": magnitudes.amax(0)}

    return Call({"x": activations(draw)}, peer)


def int8_quantize(draw: Draw) -> Call:
    def peer(x: torch.Tensor) -> Tensors:
        q, row_absmax, _ = functional.int8_vectorwise_quant(x)
        return {"q": q, "row_absmax": row_absmax}

    return BitsandbytesCall({"x": activations(draw)}, peer, tolerance=HALF_TOLERANCE)


def int8_matmul(draw: Draw) -> Call:
    n, k = draw.sides("n", "k", multiple=64)
    return BitsandbytesCall(
        {
            "a": codes(draw, draw.extent("rows", min(n, k) / 16, min(n, k)), k),
            "b": codes(draw, n, k),
        },
        lambda a, b: {"y": functional.int8_linear_matmul(a, b)},
        {"transpose_b": True},
        tolerance=0,
        kept={"b"},
    )


def int8_dequantize(draw: Draw) -> Call:
    rows, columns = draw.sides("rows", "columns", multiple=64)
    return BitsandbytesCall(
        {
            "q": draw.integers(-(1 << 17), 1 << 17, rows, columns),
            "row_absmax": draw.normal(rows).abs_(),
            "col_absmax": draw.normal(columns).abs_(),
        },
        lambda q, row_absmax, col_absmax: {
            "x": functional.int8_mm_dequant(q, row_absmax, col_absmax)
        },
        {"out_dtype": "f16"},
        tolerance=HALF_TOLERANCE,
    )


def linear_int8(draw: Draw) -> Call:
    x, weight = layer(draw, (1, 4096), torch.float16)
    outliers = draw.integers(0, x.shape[1], draw.extent("outliers", 1, 16))
    x[:, outliers] += 2 * OUTLIER_THRESHOLD
    state = bnb.MatmulLtState()
    state.CB, state.SCB, _ = functional.int8_vectorwise_quant(weight)
    state.threshold = OUTLIER_THRESHOLD
    state.is_training = state.has_fp16_weights = False
    return BitsandbytesCall(
        {"x": x, "q": state.CB, "row_absmax": state.SCB},
        lambda x, q, row_absmax: {"y": bnb.matmul(x, q, state=state)},
        {"threshold": OUTLIER_THRESHOLD},
        tolerance=HALF_TOLERANCE,
        kept={"q", "row_absmax"},
    )


def int8_columns(draw: Draw) -> Call:
    rows, columns = draw.sides("rows", "columns")
    indices = draw.integers(0, columns, draw.extent("indices", 1, columns))
    return Call(
        {"a": codes(draw, rows, columns), "indices": indices},
        lambda a, indices: {"values": a.index_select(1, indices)},
        tolerance=0,
    )


def convert_layout(draw: Draw) -> Call:
    return Call(
        {"a": codes(draw, *draw.sides("rows", "columns", multiple=32))},
        lambda a: {"a": a.view(len(a), -1, 32).transpose(0, 1).flatten()},
        {"out_layout": "col32"},
        tolerance=0,
    )


CASES: Cases = {
    "quantize/dynamic8": partial(quantize, format="dynamic8"),
    "quantize/nf4": partial(quantize, format="nf4"),
    "dequantize/dynamic8": partial(dequantize, format="dynamic8"),
    "dequantize/nf4": partial(dequantize, format="nf4"),
    "linear/few": partial(linear, rows=(1, 16)),
    "linear/many": partial(linear, rows=(128, 4096)),
    "linear/f32": partial(linear, rows=(1, 4096), dtype=torch.float32),
    "linear_4bit/one": partial(linear_4bit, rows=(1, 1)),
    "linear_4bit/few": partial(linear_4bit, rows=(8, 128)),
    "linear_4bit/many": partial(linear_4bit, rows=(129, 4096)),
    "int8_statistics": int8_statistics,
    "int8_quantize": int8_quantize,
    "int8_matmul": int8_matmul,
    "int8_dequantize": int8_dequantize,
    "linear_int8": linear_int8,
    "int8_columns": int8_columns,
    "convert_layout": convert_layout,
}
