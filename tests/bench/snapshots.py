#!/usr/bin/env python3
"""Times snapshots and restores, beside a plain write and a plain read of as many bytes.

The client holds DistilGPT2's parameters with AdamW's state. Figures are medians, in GB/s:
  save      POST /v1/snapshots, beside write() and fsync() of a new file
  restore   the time that the daemon logs at its start, beside read()
A restore is timed with the file dropped from the page cache, and again with it there. The last line
is for how long a save holds up the client's other requests. Exits with 1 if the weights differ.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import numpy as np
from harness import make_parser, numd, transformer_shapes

PIECE = 1 << 20
DISTILGPT2 = [(50257, 768), (1024, 768), *transformer_shapes(6, 768), (768,), (768,)]


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@contextlib.contextmanager
def daemon(options, folder):
    """Yields a client of it, and its log."""
    command = [options.numd, "--listen", "127.0.0.1:0", "--backend", options.backend]
    command += ["--state-dir", folder]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            if not (ready := process.stdout.readline()):
                sys.exit(f"{options.numd} did not start: {process.stderr.read()}")
            with numd.Client(ready.split()[3], client="bench") as client:
                yield client, process.stderr
        finally:
            process.terminate()


def write_plainly(path, size):
    piece = memoryview(os.urandom(PIECE))
    with open(path, "wb", buffering=0) as file:
        for done in range(0, size, PIECE):
            file.write(piece[: size - done])
        os.fsync(file.fileno())


def read_plainly(path):
    piece = bytearray(PIECE)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(piece):
            pass


def drop_from_cache(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill(client):
    """Gives the first parameter."""
    random = np.random.default_rng(0)
    shapes = enumerate(DISTILGPT2)
    values = {f"p{i}": random.random(shape, np.float32) for i, shape in shapes}
    client.put_many(values)
    client.define_optimizer("run", "adamw", list(values)).step(values)
    return client.get("p0")


def longest_wait(client):
    """Of a request that needs the client's turn, while a snapshot is saved."""
    waits = [0.0]
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(client.snapshot)
        while not saving.done():
            waits.append(seconds(client.buffers, "none"))
            time.sleep(0.005)
    saving.result()
    return max(waits)


def time_saves(options, folder, times):
    with daemon(options, folder / "state") as (client, _):
        weights, size = fill(client), client.snapshot()["bytes"]
        for _ in range(options.runs):
            times["save", "disk"].append(seconds(write_plainly, folder / "plain", size))
            (folder / "plain").unlink()
            times["save", "numd"].append(seconds(client.snapshot))
            times["wait"].append(longest_wait(client))
    return weights, size


def time_restores(options, folder, times, weights):
    (file,) = (folder / "state").iterdir()
    for _ in range(options.runs):
        for case in ("restore", "restore, cached"):
            prepare = drop_from_cache if case == "restore" else read_plainly
            prepare(file)
            times[case, "disk"].append(seconds(read_plainly, file))
            prepare(file)
            with daemon(options, file.parent) as (client, log):
                if not np.array_equal(client.get("p0"), weights):
                    sys.exit("the restored weights differ")
                restored = next(line for line in log if "restored" in line)
                times[case, "numd"].append(float(re.search(r"in ([\d.]+) s", restored)[1]))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to be measured")
    parser.add_argument("--runs", type=int, default=5)
    options, times = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        weights, size = time_saves(options, Path(folder), times)
        time_restores(options, Path(folder), times, weights)

    median = {key: statistics.median(values) for key, values in times.items()}
    print(f"{options.backend}, {size / 1e9:.2f} GB\n{'':16}{'numd':>7}{'disk':>7}{'ratio':>7}")
    for case in ("save", "restore", "restore, cached"):
        ours, plain = (size / 1e9 / median[case, who] for who in ("numd", "disk"))
        print(f"{case:16}{ours:7.2f}{plain:7.2f}{ours / plain:7.2f}")
    print(f"a save takes {median['save', 'numd']:.2f} s, and the turn for {median['wait']:.2f} s")


if __name__ == "__main__":
    main()
