#!/usr/bin/env python3
"""Times the CPU back end's Cholesky beside numpy.linalg.cholesky, on the same batches.

numd's time is the daemon's own figure for a call on a resident buffer, so it leaves out transfer.
Each side's time is its best of several runs. Exits with 1 if numd is slower or wrong anywhere.
"""

import argparse
import contextlib
import http.client
import io
import json
import os
import re
import subprocess
import sys
import time

# These steer an old system OpenBLAS, and would slow the one that NumPy loads. numd keeps them.
DAEMON_ENVIRONMENT = dict(os.environ)
for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(setting, None)

import numpy as np  # noqa: E402

SHAPES = ["4096x32", "16x512"]
RESIDUAL_BOUNDS = {"float32": 2e-6, "float64": 5e-15}
# Idle threads of either side spin for a while, and would take cores from the other.
SETTLE_SECONDS = 0.3


@contextlib.contextmanager
def daemon(program):
    """Starts numd and yields a connection to it."""
    command = [program, "--listen", "127.0.0.1:0", "--backend", "cpu"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=DAEMON_ENVIRONMENT
    ) as process:
        try:
            ready = re.search(r"http://(\S+)", process.stdout.readline())
            if not ready:
                sys.exit(f"{program} did not start")
            with contextlib.closing(http.client.HTTPConnection(ready[1])) as connection:
                yield connection
        finally:
            process.terminate()


def request(connection, method, path, body=None, headers=None):
    """Returns the reply's headers and body."""
    connection.request(method, path, body, headers or {})
    reply = connection.getresponse()
    content = reply.read()
    if reply.status >= 300:
        sys.exit(f"{method} {path}: {reply.status} {content.decode(errors='replace')}")
    return reply.headers, content


def dense_batch(batch, n, dtype):
    x = np.random.default_rng(n).standard_normal((batch, n, n))
    return (x @ x.swapaxes(1, 2) / n + 0.01 * np.eye(n)).astype(dtype)


def worst_residual(a, factor):
    a, factor = a.astype(np.float64), factor.astype(np.float64)
    error = factor @ factor.swapaxes(1, 2) - a
    return np.max(np.linalg.norm(error, axis=(1, 2)) / np.linalg.norm(a, axis=(1, 2)))


def time_numd(connection, a, runs):
    """Returns the best milliseconds and the factor."""
    upload = io.BytesIO()
    np.save(upload, a)
    request(connection, "PUT", "/v1/buffers/a", upload.getvalue())
    call = json.dumps({"a": {"buffer": "a"}, "store": {"factor": "factor"}})
    time.sleep(SETTLE_SECONDS)
    times = []
    for _ in range(runs):
        headers, _ = request(connection, "POST", "/v1/ops/cholesky", call)
        times.append(float(re.search(r"device;dur=([\d.]+)", headers["Server-Timing"])[1]))
    _, npy = request(
        connection, "GET", "/v1/buffers/factor", headers={"Accept": "application/x-npy"}
    )
    return min(times), np.load(io.BytesIO(npy))


def time_numpy(a, runs):
    time.sleep(SETTLE_SECONDS)
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        np.linalg.cholesky(a)
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def compare(connection, shape, dtype, runs):
    """Prints one line, and returns whether numd was right and at least as fast."""
    batch, n = map(int, shape.split("x"))
    a = dense_batch(batch, n, dtype)
    ours, factor = time_numd(connection, a, runs)
    theirs = time_numpy(a, runs)
    residual = worst_residual(a, factor)
    print(f"{shape:>10} {dtype:>8} {ours:9.3f} {theirs:9.3f} {theirs / ours:8.2f} {residual:9.1e}")
    return ours <= theirs and residual <= RESIDUAL_BOUNDS[dtype]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numd", nargs="?", default="build/numd", help="the daemon to start")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BATCHxN")
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()

    print(f"NumPy {np.__version__}, {len(os.sched_getaffinity(0))} cores")
    print(f"{'shape':>10} {'dtype':>8} {'numd ms':>9} {'NumPy ms':>9} {'speed-up':>8}  residual")
    with daemon(options.numd) as connection:
        verdicts = [
            compare(connection, shape, dtype, options.runs)
            for shape in options.shapes
            for dtype in RESIDUAL_BOUNDS
        ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
