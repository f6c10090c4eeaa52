#!/usr/bin/env python3
"""Shows that the daemon's time and memory grow in proportion to what it is given.

Each case runs at its usual size and at ten times that, in a fresh daemon on the CPU with its limits
raised. Time is the daemon's processor time, and memory the rise of its peak resident size.
"""

import argparse
import http.client
import json
import os
import random
import subprocess
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

RAISED = "--max-buffers 2000000 --max-jobs 1000000 --max-structure 1GiB --max-json 4GiB"


def ask(connection, method, path, body=None, headers=None, status=None):
    connection.request(method, f"/v1/{path}", body, headers or {})
    reply = connection.getresponse()
    content = reply.read()
    if reply.status >= 300 and reply.status != status:
        raise SystemExit(content.decode())
    return content


def shuffled(items):
    return random.Random(0).sample(items, len(items))


def names(count):
    return shuffled([f"n{i}" for i in range(count)])


def checkpoint(count):
    entries = {
        name: {"dtype": "F32", "shape": [1], "data_offsets": [4 * i, 4 * i + 4]}
        for i, name in enumerate(names(count))
    }
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4 * count)


def buffers(send, count):
    for name in names(count):
        send("PUT", f"buffers/{name}?zeros=true&dtype=f32&shape=1")
    for name in names(count):
        send("DELETE", f"buffers/{name}")


def safetensors(send, count):
    send("POST", "buffers", checkpoint(count))
    send("GET", "buffers")
    send("GET", "buffers", headers={"Accept": "application/x-safetensors"})


def jobs(send, count):
    submit = partial(send, "POST", "ops/cholesky", '{"a": [[4]]}', {"Prefer": "respond-async"})
    for job in shuffled([json.loads(submit())["job"] for _ in range(count)]):
        send("GET", f"jobs/{job}?wait=60")
        send("DELETE", f"jobs/{job}")


def optimizers(send, count):
    send("POST", "buffers", checkpoint(count))
    for name in names(count):
        send("PUT", f"optimizers/{name}", json.dumps({"algorithm": "sgd", "params": [name]}))
    send("GET", "optimizers")
    for name in names(count):
        send("DELETE", f"optimizers/{name}")


def parameters(send, count):
    send("POST", "buffers", checkpoint(count))
    send("PUT", "optimizers/o", json.dumps({"algorithm": "adam", "params": names(count)}))
    send("POST", "optimizers/o/step", checkpoint(count))
    send("POST", "optimizers/o/step", json.dumps({"grads": {name: [1] for name in names(count)}}))
    send("PUT", "optimizers/o/state", send("GET", "optimizers/o/state"))
    send("DELETE", "optimizers/o")


def json_keys(send, count):
    send("POST", "ops/cholesky", json.dumps(dict.fromkeys(names(count), 1)), status=400)


def json_numbers(send, count):
    send("PUT", "buffers/x", b"[" + b"0.1234567," * count + b"1]")
    send("GET", "buffers/x")


CASES = {
    buffers: 10_000,
    safetensors: 100_000,
    jobs: 1024,
    optimizers: 2000,
    parameters: 10_000,
    json_keys: 100_000,
    json_numbers: 1_000_000,
}


@contextmanager
def daemon(program):
    command = [program, "--listen", "127.0.0.1:0", "--backend", "cpu", *RAISED.split()]
    # Idle threads of a team spin, which would count as the daemon's time.
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            address = process.stdout.readline().split()[3].removeprefix("http://")
            with closing(http.client.HTTPConnection(address)) as connection:
                yield process.pid, partial(ask, connection)
        finally:
            process.terminate()


def usage(pid):
    """Seconds of processor time, and the peak resident size in MiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    clock = (~pid << 3) | 2  # as clock_getcpuclockid gives it
    return time.clock_gettime(clock), int(status.split("VmHWM:")[1].split()[0]) / 1024


def measure(program, case, count):
    with daemon(program) as (pid, send):
        case(send, 1)  # what is done only once stays out of the figures
        before = usage(pid)
        case(send, count)
        return [after - earlier for after, earlier in zip(usage(pid), before, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numd", default=Path(__file__).resolve().parents[2] / "build/numd")
    parser.add_argument("cases", nargs="*", help=", ".join(case.__name__ for case in CASES))
    options = parser.parse_args()
    print("| case | n | seconds | at 10 n | ratio | MiB | at 10 n |\n" + "| --- " * 7 + "|")
    for case, count in CASES.items():
        if options.cases and case.__name__ not in options.cases:
            continue
        (short, small), (long, large) = (measure(options.numd, case, n * count) for n in (1, 10))
        times = f"{short:.2f} | {long:.2f} | {long / short:.1f}"
        print(f"| {case.__name__} | {count:,} | {times} | {small:.1f} | {large:.1f} |", flush=True)


if __name__ == "__main__":
    main()
