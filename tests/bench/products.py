#!/usr/bin/env python3
"""Times linear_4bit and linear on resident weights, beside bitsandbytes and torch on one device.

Weights are NF4 in blocks of 64, or bf16; x is bf16. Each call takes the next of several copies of
the weight, so that no cache holds it. Figures are median microseconds a call:
  alone    wall time from an idle device to an idle device; numd's is the daemon's own, with its
           allocations and without HTTP
  queued   among many that share one wait, which on a GPU is the kernels' time; numd's is from
           bench_linear, since the daemon waits after each op
Exits with 1 if any result differs from a float32 product.
"""

import http.client
import itertools
import math
import subprocess
import sys
from pathlib import Path

import torch
from optimizer_step import daemon, make_parser, milliseconds
from solves import median_of, time_numd

try:
    import bitsandbytes as bnb
except ImportError:
    bnb = None

SHAPES = {"cuda": "4096x4096 14336x4096 8192x28672 28672x8192", "cpu": "1024x1024 512x4096"}
ROWS = {"cuda": [1, 16, 64, 128, 256, 4096], "cpu": [1, 16, 256]}
ROTATED_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}
TITLES = ("linear_4bit", "bnb", "linear", "torch")
QUEUED_CALLS = 32


def check(name, y, wanted):
    if not (y.float().cpu() - wanted).norm() <= 1e-2 * wanted.norm():
        sys.exit(f"{name} differs from the float32 product")


class Layer:
    """One weight, in every form and as many copies as it takes."""

    def __init__(self, client, shape, options):
        self.client, self.device = client, options.backend
        self.kernels = Path(options.numd).parent / "bench/bench_linear"
        self.connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
        self.outputs, self.depth = map(int, shape.split("x"))
        self.weight = torch.randn(self.outputs, self.depth, device=self.device).bfloat16()
        rotated = ROTATED_BYTES[self.device] / self.weight.numel()
        self.dense = [self.weight.clone() for _ in range(math.ceil(rotated / 2))]
        for i, copy in enumerate(self.dense):
            client.put(f"weight{i}", copy)

        names = ["q", "absmax", *(["nested_absmax", "nested_offset"] * options.nested)]
        self.packed, self.theirs = [], []
        for i in range(math.ceil(rotated * 2)):
            stores = "&".join(f"store.{name}={name}{i}" for name in names)
            nested = str(options.nested).lower()
            self.call(f"quantize?x=@weight0&format=nf4&nested={nested}&{stores}")
            self.packed.append("&".join(f"{name}=@{name}{i}" for name in names))
            if bnb:
                self.theirs.append(
                    bnb.functional.quantize_4bit(
                        self.weight, quant_type="nf4", compress_statistics=options.nested
                    )
                )
        settings = f"format=nf4&out_shape={self.outputs},{self.depth}&out_dtype=f32"
        self.call(f"dequantize?{self.packed[0]}&{settings}&store.x=decoded")
        self.decoded = self.fetch("decoded", self.weight.shape, torch.float32)

    def call(self, call):
        return time_numd(self.connection, f"/v1/ops/{call}")

    def fetch(self, name, shape, dtype):
        return self.client.get(name, out=torch.empty(shape, dtype=dtype, device=self.device))

    def time_ours(self, op, weights, wanted):
        turns = itertools.cycle(f"{op}?x=@x&{weight}&store.y=y" for weight in weights)
        median = median_of(lambda: self.call(next(turns)))
        check(op, self.fetch("y", wanted.shape, torch.bfloat16), wanted)
        return median

    def time_theirs(self, name, product, weights, wanted):
        """Alone and queued."""
        if not weights:
            return math.nan, math.nan
        check(name, product(weights[0]), wanted)
        turns = itertools.cycle(weights)

        def time_calls(count):
            def calls():
                for _ in range(count):
                    product(next(turns))

            return median_of(lambda: 1e3 * milliseconds(calls, self.device)[0]) / count

        return time_calls(1), time_calls(QUEUED_CALLS)

    def time_kernels(self, rows):
        sizes = (rows, self.outputs, self.depth, ROTATED_BYTES[self.device], QUEUED_CALLS)
        return map(
            float, subprocess.check_output([self.kernels, self.device, *map(str, sizes)]).split()
        )

    def compare(self, rows):
        x = torch.randn(rows, self.depth, device=self.device).bfloat16()
        self.client.put("x", x)
        quantized, exact = ((x.float() @ w.float().T).cpu() for w in (self.decoded, self.weight))
        packed = [f"{inputs}&out_features={self.outputs}" for inputs in self.packed]
        dense = [f"weight=@weight{i}" for i in range(len(self.dense))]
        packed_kernel, dense_kernel = self.time_kernels(rows)
        return (
            (self.time_ours("linear_4bit", packed, quantized), packed_kernel),
            self.time_theirs(
                "bitsandbytes", lambda w: bnb.matmul_4bit(x, w[0].t(), w[1]), self.theirs, quantized
            ),
            (self.time_ours("linear", dense, exact), dense_kernel),
            self.time_theirs("torch", lambda w: x @ w.T, self.dense, exact),
        )


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", metavar="OUTPUTSxINPUTS")
    parser.add_argument("--rows", nargs="+", type=int)
    parser.add_argument("--nested", action="store_true", help="quantize the scales too")
    options = parser.parse_args()
    with daemon(options) as client, torch.no_grad():
        print(f"bitsandbytes {bnb.__version__ if bnb else 'is not installed'}")
        print(
            f"{'weight':>11} {'rows':>5}", *(f"{title:>15}" for title in TITLES), "(alone / queued)"
        )
        for shape in options.shapes or SHAPES[options.backend].split():
            layer = Layer(client, shape, options)
            for rows in options.rows or ROWS[options.backend]:
                cells = (f"{alone:7.0f} /{queued:6.0f}" for alone, queued in layer.compare(rows))
                print(f"{shape:>11} {rows:5}", *cells, flush=True)
            for buffer in client.buffers():
                client.delete(buffer)


if __name__ == "__main__":
    main()
