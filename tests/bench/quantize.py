#!/usr/bin/env python3
"""Times quantize and dequantize on resident tensors, beside bitsandbytes on the same device.

Figures are median microseconds of wall time, from an idle device to an idle device. numd's is the
daemon's own for the call, with its allocations and without HTTP; GB/s counts x and the codes once.
Exits with 1 if the two disagree.
"""

import http.client
import itertools
import sys

import bitsandbytes.functional as bnb
import torch
from optimizer_step import daemon, make_parser, milliseconds
from solves import median_of, time_numd

CASES = ["dynamic8:4096", "dynamic8:256", "nf4:64", "nf4:64:nested", "fp4:64"]
COUNTS = {"cuda": 1 << 28, "cpu": 1 << 22}
PARTS = ["q", "absmax", "nested_absmax", "nested_offset"]


def their_functions(format, block, nested):
    if format == "dynamic8":
        settings = dict(blocksize=block, nested=nested)
        return lambda x: bnb.quantize_blockwise(x, **settings), bnb.dequantize_blockwise
    settings = dict(blocksize=block, compress_statistics=nested, quant_type=format)
    return lambda x: bnb.quantize_4bit(x, **settings), bnb.dequantize_4bit


def compare(connection, call, function, device, moved):
    """One cell of the table."""
    ours = median_of(lambda: time_numd(connection, f"/v1/ops/{call}"))
    theirs = median_of(lambda: 1e3 * milliseconds(function, device)[0])
    return f"{ours:10.0f} {moved / ours / 1e3:6.1f} {theirs:9.0f} {theirs / ours:6.2f}"


def run_case(client, connection, case, x, name):
    format, block, *nested = case.split(":")
    quantize, dequantize = their_functions(format, int(block), bool(nested))
    q, state = quantize(x)
    parts = PARTS if nested else PARTS[:2]
    packing = f"format={format}&block_size={block}"
    there = f"quantize?x=@x&{packing}&nested={'true' if nested else 'false'}"
    there += "".join(f"&store.{part}={part}" for part in parts)
    back = f"dequantize?{packing}&out_shape={len(x)}&out_dtype={name}&store.x=y"
    back += "".join(f"&{part}=@{part}" for part in parts)
    device, moved = x.device.type, x.nbytes + q.nbytes
    cells = [
        compare(connection, there, lambda: quantize(x), device, moved),
        compare(connection, back, lambda: dequantize(q, state), device, moved),
    ]
    # An element on a border may take either code, so the two are judged against the error itself.
    ours, theirs = client.get("y", out=torch.empty_like(x)).float(), dequantize(q, state).flatten()
    if not (ours - theirs).norm() <= 0.2 * (x.float() - theirs).norm():
        sys.exit(f"{case} from {name} differs from bitsandbytes")
    print(f"{case:>14} {name:>8}", *cells, sep=" |", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="FORMAT:BLOCK[:nested]")
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2])
    parser.add_argument("--count", type=int, help="elements; 2^28 on a GPU and 2^22 on the CPU")
    options = parser.parse_args()
    with daemon(options) as client:
        connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
        titles = ("quantize", "dequantize")
        cells = (f"{title:>10} {'GB/s':>6} {'peer':>9} {'ratio':>6}" for title in titles)
        print(f"{'':23}", *cells, sep=" |", flush=True)
        for case, name in itertools.product(options.cases, options.dtypes):
            x = torch.randn(options.count or COUNTS[options.backend], device=options.backend)
            x = x.to(getattr(torch, name))
            client.put("x", x)
            run_case(client, connection, case, x, name)


if __name__ == "__main__":
    main()
