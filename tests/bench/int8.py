#!/usr/bin/env python3
"""Times the int8 ops on resident buffers, beside bitsandbytes and a bf16 linear layer in torch.

Figures are median microseconds of wall time, from an idle device to an idle device. numd's is the
daemon's own for the call, with its allocations and without HTTP. The ratio is bitsandbytes' time to
numd's. x is f16 [m, k], and the weight is [n, k]. Exits with 1 if the two disagree.
"""

import http.client
import sys
import time

import bitsandbytes as bnb
import torch
from bitsandbytes import functional
from optimizer_step import SETTLE_SECONDS, daemon, make_parser, milliseconds
from solves import median_of, time_numd

SHAPES = {
    "cuda": ["4096x4096x4096", "2048x14336x4096", "64x4096x4096", "1x14336x4096"],
    "cpu": ["512x1024x1024", "1x4096x4096"],
}
THRESHOLD = 6.0
# Of the norm. A value on a border may take the neighbouring code.
TOLERANCE = 2e-3


class Bench:
    def __init__(self, client, device):
        self.client, self.device = client, device
        self.connection = http.client.HTTPConnection(client.url.removeprefix("http://"))

    def time_peer(self, work):
        time.sleep(SETTLE_SECONDS)
        return median_of(lambda: 1e3 * milliseconds(work, self.device)[0])

    def compare(self, title, call, peer, tolerance=TOLERANCE):
        """One line of the table. The call stores, as result, what peer returns."""
        time.sleep(SETTLE_SECONDS)
        ours = median_of(lambda: time_numd(self.connection, f"/v1/ops/{call}"))
        theirs, wanted = self.time_peer(peer), peer()
        got = self.client.get("result", out=torch.empty_like(wanted))
        if not (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm():
            sys.exit(f"{call} differs from bitsandbytes")
        print(f"  {title:<30} {ours:9.0f} {theirs:12.0f} {theirs / ours:6.2f}", flush=True)


def time_parts(bench, x, w, w_absmax, bias):
    q, x_absmax, _ = functional.int8_vectorwise_quant(x)
    sums = functional.int8_linear_matmul(q, w)
    bench.client.put_many({"x": x, "q": q, "x_absmax": x_absmax, "sums": sums})
    bench.compare(
        "quantize",
        "int8_quantize?x=@x&store.q=result&store.row_absmax=rows",
        lambda: functional.int8_vectorwise_quant(x)[0],
    )
    if bench.device == "cuda":  # bitsandbytes has none on the CPU
        bench.compare(
            "quantize, double",
            "int8_quantize?x=@x&scheme=double&store.q=codes&store.q_col=result"
            "&store.row_absmax=rows&store.col_absmax=columns",
            lambda: functional.int8_double_quant(x)[1],
            tolerance=1e-2,  # it rounds 127 x to f16
        )
    bench.compare(
        "product",
        "int8_matmul?a=@q&b=@w&transpose_b=true&store.y=result",
        lambda: functional.int8_linear_matmul(q, w),
        tolerance=0,
    )
    bench.compare(
        "dequantize",
        "int8_dequantize?q=@sums&row_absmax=@x_absmax&col_absmax=@w_absmax&bias=@bias"
        "&out_dtype=f16&store.x=result",
        lambda: functional.int8_mm_dequant(sums, x_absmax, w_absmax, bias=bias),
    )


def time_layer(bench, x, w, w_absmax, bias, outliers):
    x = x.clone()
    x[:, torch.randperm(x.shape[1])[:outliers]] += 2 * THRESHOLD
    state = bnb.MatmulLtState()
    state.CB, state.SCB, state.threshold = w, w_absmax, THRESHOLD if outliers else 0.0
    state.is_training = state.has_fp16_weights = False
    bench.client.put("x", x)
    bench.compare(
        f"LLM.int8, {outliers} outlier columns" if outliers else "LLM.int8, no threshold",
        f"linear_int8?x=@x&q=@w&row_absmax=@w_absmax&bias=@bias&threshold={state.threshold}"
        "&store.y=result",
        lambda: bnb.matmul(x, w, state=state, bias=bias),
    )


def run_shape(bench, shape, outlier_counts):
    m, n, k = map(int, shape.split("x"))
    x, weight, bias = (
        torch.randn(size, device=bench.device).clamp_(-5, 5).half() for size in [(m, k), (n, k), n]
    )
    w, w_absmax, _ = functional.int8_vectorwise_quant(weight.div_(k**0.5))
    bench.client.put_many({"w": w, "w_absmax": w_absmax, "bias": bias})
    plain = [tensor.bfloat16() for tensor in (x, weight, bias)]
    bf16 = bench.time_peer(lambda: torch.nn.functional.linear(*plain))
    print(f"{shape}: the layer in bf16 takes {bf16:.0f}")
    time_parts(bench, x, w, w_absmax, bias)
    for outliers in outlier_counts:
        time_layer(bench, x, w, w_absmax, bias, min(outliers, k))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", metavar="MxNxK")
    parser.add_argument("--outliers", nargs="+", type=int, default=[0, 8, 256], metavar="COLUMNS")
    options = parser.parse_args()
    torch.manual_seed(0)
    with daemon(options) as client:
        print(f"{'bitsandbytes ' + bnb.__version__:<32} {'numd':>9} bitsandbytes  ratio")
        bench = Bench(client, options.backend)
        for shape in options.shapes or SHAPES[options.backend]:
            run_shape(bench, shape, options.outliers)


if __name__ == "__main__":
    main()
