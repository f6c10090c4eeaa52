#!/usr/bin/env python3
"""Times cholesky_solve and cholesky_inverse on resident factors, beside torch's on the same GPU.

Figures are median microseconds of wall time, from an idle device to an idle device. numd's is the
daemon's own for the call, with its allocations and without HTTP. torch gets the factor in whichever
memory order it is quicker with. Exits with 1 if the two disagree.
"""

import http.client
import re
import statistics
import sys
import time

import torch
from optimizer_step import daemon, make_parser

SHAPES = "4096x32 1024x64 256x128 64x256 16x512 640x512 4x1024 60x1024 2x2048 8x2048 1x4096 2x4096"
SHAPES += " 1x8192 1x16384 1x32768"
LARGEST_INVERSE = 8192
ENOUGH_MICROSECONDS = 20_000


def median_of(measure):
    measure()
    times = []
    while len(times) < 3 or (len(times) < 25 and sum(times) < ENOUGH_MICROSECONDS):
        times.append(measure())
    return statistics.median(times)


def time_numd(connection, path):
    connection.request("POST", path)
    reply = connection.getresponse()
    content = reply.read()
    if reply.status != 200:
        sys.exit(content.decode())
    return 1e3 * float(re.search(r"device;dur=([\d.]+)", reply.headers["Server-Timing"])[1])


def time_torch(function, factor):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(factor)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def compare(client, connection, factors, call, function):
    """One cell of the table."""
    ours = median_of(lambda: time_numd(connection, f"/v1/ops/{call}"))
    theirs = min(median_of(lambda f=factor: time_torch(function, f)) for factor in factors)
    wanted = function(factors[0])
    got = client.get("result", out=torch.empty(wanted.shape, dtype=wanted.dtype, device="cuda"))
    if not (got - wanted).norm() <= 1e-4 * wanted.norm():
        sys.exit(f"{call} differs from torch")
    return f"{ours:9.0f} {theirs:9.0f} {theirs / ours:6.2f}"


def run_shape(client, connection, shape, dtype):
    batch, n = map(int, shape.split("x"))
    factor = torch.randn(batch, n, n, dtype=dtype, device="cuda").tril_().div_(2 * n**0.5)
    factor.diagonal(dim1=1, dim2=2).add_(1).clamp_(min=0.5)
    factors = (factor, factor.mT.contiguous().mT)
    client.put("factor", factor)
    cells = []
    for columns in (1, 64):
        b = torch.randn(batch, n, columns, dtype=dtype, device="cuda")
        client.put("b", b)
        call = "cholesky_solve?factor=@factor&b=@b&store.x=result"
        cells.append(
            compare(client, connection, factors, call, lambda f, b=b: torch.cholesky_solve(b, f))
        )
    if n <= LARGEST_INVERSE:
        call = "cholesky_inverse?factor=@factor&store.inverse=result"
        cells.append(compare(client, connection, factors, call, torch.cholesky_inverse))
    print(f"{shape:>9}", *cells, sep=" |", flush=True)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES.split(), metavar="BATCHxN")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args()
    with daemon(options) as client:
        connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
        titles = ("1 column", "64 columns", "inverse")
        print(
            "batch x n", *(f"{title:>10} {'torch':>8} {'ratio':>6}" for title in titles), sep=" |"
        )
        for shape in options.shapes:
            run_shape(client, connection, shape, getattr(torch, options.dtype))


if __name__ == "__main__":
    main()
