"""The cases of the sparse, statistical and elementwise ops, beside the same formula in torch."""

import math

import torch

from .draws import Draw
from .problems import Call, Cases, Tensors

DENSITY = 0.01
HISTOGRAM_SIDE = 256
QUANTILE_CHUNK = 4096


def spmm(draw: Draw) -> Call:
    k, n = draw.sides("k", "n")
    rows = draw.extent("rows", k / 4, k)
    count = draw.extent("entries", rows, 16 * rows)

    def peer(rows: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, b: torch.Tensor):
        places = torch.stack([rows, columns])
        return {"y": torch.sparse_coo_tensor(places, values, shape, check_invariants=False) @ b}

    shape = (rows, k)
    inputs = {"rows": draw.integers(0, rows, count), "columns": draw.integers(0, k, count)}
    inputs |= {"values": draw.normal(count), "b": draw.normal(k, n)}
    return Call(inputs, peer, {"out_rows": rows})


def estimate_quantiles(draw: Draw) -> Call:
    """The peer averages the quantiles of chunks too. numd may give the exact ones instead."""
    count = draw.extent("count", max(draw.elements, 256))
    chunk = min(count, QUANTILE_CHUNK)
    shares = (torch.arange(256, device=draw.device) + 0.5) / 256
    ranks = (shares * (chunk - 1)).round().long()

    def peer(x: torch.Tensor) -> Tensors:
        chunks = x[: count - count % chunk].view(-1, chunk)
        return {"quantiles": chunks.sort().values[:, ranks].mean(0)}

    return Call({"x": draw.normal(count)}, peer, tolerance=0.03)


def histogram_scatter_add(draw: Draw) -> Call:
    count = draw.count()
    side = min(math.isqrt(count), HISTOGRAM_SIDE)

    def peer(
        histogram: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, values: torch.Tensor
    ) -> Tensors:
        return {"histogram": histogram.flatten().index_add(0, rows * side + columns, values)}

    places = {name: draw.integers(0, side, count) for name in ("rows", "columns")}
    return Call(
        {"histogram": draw.normal(side, side), **places, "values": draw.normal(count)}, peer
    )


def percentile_clipping(draw: Draw) -> Call:
    count = draw.count()

    def peer(grad: torch.Tensor, history: torch.Tensor) -> Tensors:
        norm, history = grad.norm(), history.clone()
        history[2] = norm.square()
        clip = history.sort().values[5].sqrt()
        return {"gnorm_scale": (clip / norm).clamp(max=1), "history": history}

    inputs = {"grad": draw.normal(count), "history": count * draw.normal(100).exp_()}
    return Call(inputs, peer, {"step": 2}, tolerance=1e-3)


def fill(draw: Draw) -> Call:
    count = draw.count()
    return Call(
        {},
        lambda: {"x": torch.full([count], 1.5, device=draw.device)},
        {"out_shape": [count], "value": 1.5},
    )


def arange(draw: Draw) -> Call:
    count = draw.count()
    return Call(
        {},
        lambda: {"x": torch.arange(count, dtype=torch.int32, device=draw.device)},
        {"out_shape": [count], "out_dtype": "i32"},
    )


def mul(draw: Draw) -> Call:
    count = draw.count()
    return Call({"a": draw.normal(count), "b": draw.normal(count)}, lambda a, b: {"y": a * b})


def blocks(draw: Draw) -> tuple[torch.Tensor, dict[str, int]]:
    """Vectors of one block each, and the arguments that say so."""
    block = draw.extent("block", min(draw.elements / 4, 1024), min(draw.elements, 32768))
    x = draw.normal(draw.extent("blocks", draw.elements / block), block)
    return x, {"topk_block": block, "k": math.ceil(block * DENSITY)}


def sparse_rows(draw: Draw) -> tuple[Tensors, dict[str, int]]:
    """The indices are i64, since torch gathers and scatters by no others."""
    x, arguments = blocks(draw)
    return {"x": x, "indices": x.topk(arguments["k"]).indices.sort().values}, arguments


def block_topk(draw: Draw) -> Call:
    x, arguments = blocks(draw)

    def peer(x: torch.Tensor) -> Tensors:
        indices = x.abs().topk(arguments["k"], sorted=False).indices.sort().values
        return {"indices": indices, "values": x.gather(1, indices)}

    # Of equal magnitudes, torch may take any.
    return Call({"x": x}, peer, arguments, tolerance=0.05)


def sparse_gather(draw: Draw) -> Call:
    inputs, arguments = sparse_rows(draw)
    return Call(inputs, lambda x, indices: {"values": x.gather(1, indices)}, arguments)


def sparse_scatter(draw: Draw) -> Call:
    inputs, arguments = sparse_rows(draw)
    return Call(
        {**inputs, "values": draw.normal(*inputs["indices"].shape)},
        lambda x, indices, values: {"x": x.scatter(1, indices, values)},
        arguments,
    )


def sparse_zero(draw: Draw) -> Call:
    inputs, arguments = sparse_rows(draw)
    return Call(inputs, lambda x, indices: {"x": x.scatter(1, indices, 0.0)}, arguments)


def ranges(draw: Draw) -> torch.Tensor:
    """Rows of one block each. The values are bf16, so their ranges need no rounding."""
    block = draw.extent("block", min(draw.elements / 4, 1024), min(draw.elements, 1e5), multiple=2)
    return draw.normal(draw.extent("blocks", draw.elements / block), block).bfloat16().float()


def encode_ranges(x: torch.Tensor) -> Tensors:
    lo, hi = x.aminmax(dim=1, keepdim=True)
    codes = ((x - lo) / ((hi - lo) / 15) + 0.5).to(torch.uint8).view(-1, 2)
    packed = codes[:, 0] << 4 | codes[:, 1]
    return {"codes": packed, "lo": lo.flatten().bfloat16(), "hi": hi.flatten().bfloat16()}


def minmax4_quantize(draw: Draw) -> Call:
    x = ranges(draw)
    return Call({"x": x}, encode_ranges, {"quant_block": x.shape[1]}, tolerance=0.05)


def minmax4_dequantize(draw: Draw) -> Call:
    def peer(codes: torch.Tensor, lo: torch.Tensor, hi: torch.Tensor) -> Tensors:
        steps = torch.stack([codes >> 4, codes & 15], 1).view(len(lo), -1)
        lo, hi = lo.float()[:, None], hi.float()[:, None]
        return {"x": torch.addcmul(lo, steps, (hi - lo) / 15)}

    x = ranges(draw)
    return Call(encode_ranges(x), peer, {"quant_block": x.shape[1]})


def fisher_solve(draw: Draw) -> Call:
    m = draw.extent("m", 2, min(math.sqrt(draw.elements), 1024))
    count = draw.extent("count", draw.elements / m)
    damp = count / m

    def peer(x: torch.Tensor, window: torch.Tensor) -> Tensors:
        gram = (window @ window.T).double()
        gram.diagonal().add_(m * damp)
        weights = torch.cholesky_solve((window @ x).double()[:, None], torch.linalg.cholesky(gram))
        return {"y": (x - weights.float().squeeze(1) @ window) / damp}

    inputs = {"x": draw.normal(count), "window": draw.normal(m, count)}
    return Call(inputs, peer, {"damp": damp}, tolerance=1e-4, kept={"window"})


CASES: Cases = {
    case.__name__: case
    for case in (
        spmm,
        estimate_quantiles,
        histogram_scatter_add,
        percentile_clipping,
        fill,
        arange,
        mul,
        block_topk,
        sparse_gather,
        sparse_scatter,
        sparse_zero,
        minmax4_quantize,
        minmax4_dequantize,
        fisher_solve,
    )
}
