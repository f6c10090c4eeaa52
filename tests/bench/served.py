#!/usr/bin/env python3
"""Times what the daemon adds to the kernels of a resident Cholesky, and a program beside its calls.

Figures are median microseconds. "served" is the daemon's Server-Timing for a call that names its
triangle and stores its factor. "kernels" is what bench_cholesky measures in the same run.
"""

import statistics
import subprocess
import time
from pathlib import Path

import torch
from harness import RawSocket, daemon, make_parser

SHAPES = "4096x32 1024x64 256x128 64x256 16x512 640x512 4x1024 60x1024 2x2048 8x2048 1x4096 2x4096"
SHAPES += " 1x8192 1x16384 1x32768"
FACTOR = "/v1/ops/cholesky?a=@a&upper=false&store.factor=l"
PROGRAM_SHAPES = ["1x32", "1x400", "64x256"]
BURSTS, BURST_SECONDS, REST_SECONDS = 3, 0.06, 0.3


def burst(measure):
    """Warms up for half its time. It is short, as bench_cholesky's are, to meet the same clock."""
    time.sleep(REST_SECONDS)
    times, end = [], time.perf_counter() + BURST_SECONDS
    while len(times) < 4 or time.perf_counter() < end:
        times.append(measure())
    return statistics.median(times[len(times) // 2 :])


def median_of(measure):
    return statistics.median(burst(measure) for _ in range(BURSTS))


def time_kernels(program, shapes):
    table = subprocess.run([program, *shapes], capture_output=True, text=True, check=True).stdout
    rows = [line.split() for line in table.splitlines() if line.startswith("f32")]
    return {row[2]: float(row[3]) for row in rows}


def put_matrices(client, shape):
    """The same kind as bench_cholesky's."""
    batch, n = map(int, shape.split("x"))
    x = torch.randn(batch, n, n, device="cuda")
    a = torch.baddbmm(torch.eye(n, device="cuda"), x, x.mT, beta=0.01, alpha=1 / n)
    client.put("a", a)
    client.put("b", x[..., 0])


def time_requests(connection, requests):
    """Wall time at the caller."""
    start = time.perf_counter()
    for request in requests:
        connection.exchange(request)
    return 1e6 * (time.perf_counter() - start)


def compare_program(connection):
    """Ten factorizations and ten solves, each solve taking the one before it."""
    calls, singly, b = [], [], {"buffer": "b"}
    for i in range(10):
        calls += [
            {"op": "cholesky", "a": {"buffer": "a"}, "upper": False, "as": f"l{i}"},
            {"op": "cholesky_solve", "factor": f"l{i}", "b": b, "check": False, "as": f"x{i}"},
        ]
        solve = f"cholesky_solve?factor=@l&b=@{'x' if i else 'b'}&check=false&store.x=x"
        singly += [connection.encode(FACTOR), connection.encode(f"/v1/ops/{solve}")]
        b = f"x{i}"
    whole = [connection.encode("/v1/programs", {"calls": calls, "store": {b: "x"}})]
    return [median_of(lambda r=each: time_requests(connection, r)) for each in (singly, whole)]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES.split(), metavar="BATCHxN")
    options = parser.parse_args()
    kernels = time_kernels(Path(options.numd).parent / "bench/bench_cholesky", options.shapes)
    with daemon(options) as client:
        connection = RawSocket(client.url)
        print("batch x n   kernels    served      more")
        for shape in options.shapes:
            put_matrices(client, shape)
            served = median_of(
                lambda: 1e3 * connection.daemon_milliseconds(connection.encode(FACTOR))
            )
            more = served - kernels[shape]
            print(f"{shape:>9} {kernels[shape]:9.1f} {served:9.1f} {more:9.1f}", flush=True)

        print("\nbatch x n  20 calls 1 program")
        for shape in PROGRAM_SHAPES:
            put_matrices(client, shape)
            print(f"{shape:>9}", *(f"{each:9.0f}" for each in compare_program(connection)))


if __name__ == "__main__":
    main()
