#!/usr/bin/env python3
"""Measures small calls: how many a second, how they and a trainer bear each other, and from what
size the back end is quicker than the host. It needs wrk, which makes the load on loopback.

Each call factors an 8 x 8 matrix. It is sent as JSON with all its digits, or it is resident.
"device" is a second daemon, with --max-host-call 0. /healthz shows what HTTP alone costs.
The trainer is GPT-2 small in plain torch, or a tiny one on the CPU.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from harness import ROOT, RawSocket, daemon_process, make_parser

sys.path.insert(0, str(ROOT / "clients/python/examples"))

import numd
import train_gpt2 as example

FACTOR = "/v1/ops/cholesky"
TRAINER_FLAGS = {
    "cuda": ["--size", "small", "--batch", "8", "--context", "1024"],
    "cpu": ["--size", "tiny", "--batch", "2", "--context", "32"],
}
REPORT = """
done = function(all, latency)
  local e = all.errors
  print(e.connect + e.read + e.write + e.status + e.timeout, 1e6 * all.requests / all.duration,
        latency:percentile(50), latency:percentile(99))
end
"""


def positive_definite(random: np.random.Generator, *shape: int) -> np.ndarray:
    x = random.standard_normal((*shape, shape[-1]))
    return x @ x.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])


@dataclass(frozen=True)
class Load:
    name: str
    url: str
    body: str | None = ""  # None makes it a GET

    def run(self, connections: int, seconds: int) -> str:
        """Returns the calls a second, and the median and 99th percentile of their microseconds."""
        post = f'wrk.method = "POST"\nwrk.body = [=[{self.body}]=]' if self.body is not None else ""
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            print(post, REPORT, file=script, flush=True)
            command = ["wrk", f"-t{min(connections, 4)}", f"-c{connections}", f"-d{seconds}s"]
            output = subprocess.check_output([*command, "-s", script.name, self.url], text=True)
        errors, rate, median, slow = map(float, output.splitlines()[-1].split())
        if errors:
            sys.exit(f"{self.name}: {errors:.0f} calls failed")
        return f"{self.name:<16}{connections:>12}{rate:>10.0f}{median:>10.0f}{slow:>10.0f}"


HEADING = f"{'':<16}{'connections':>12}{'calls/s':>10}{'median us':>10}{'p99 us':>10}"


def make_loads(host: str, device: str, random: np.random.Generator) -> list[Load]:
    a = positive_definite(random, 8)
    with numd.Client(host, client="default") as client:
        client.put("a", a)
    body = json.dumps({"a": a.tolist()})
    return [
        Load("JSON, host", host + FACTOR, body),
        Load("JSON, device", device + FACTOR, body),
        Load("resident", f"{host}{FACTOR}?a=@a"),
        Load("/healthz", f"{host}/healthz", None),
    ]


def measure_rates(loads: list[Load], seconds: int) -> None:
    print(f"\nOn an idle machine\n{HEADING}")
    for load in loads:
        for connections in (1, 32):
            print(load.run(connections, seconds), flush=True)


class Trainer:
    def __init__(self, backend: str) -> None:
        self._settings = example.make_parser().parse_args(
            [*TRAINER_FLAGS[backend], "--device", backend]
        )
        self._tokens = example.read_tokens(self._settings)
        self._model = example.make_model(self._settings)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), fused=True)
        for _ in range(3):
            self._step()

    def _step(self) -> None:
        float(example.train_step(self._model, self._optimizer, self._tokens, 0, self._settings))

    @contextmanager
    def running(self) -> Iterator[list[float]]:
        """Trains meanwhile, and adds the milliseconds of each iteration to the list."""
        times: list[float] = []
        stop = threading.Event()

        def train() -> None:
            while not stop.is_set():
                begin = time.perf_counter()
                self._step()
                times.append(1e3 * (time.perf_counter() - begin))

        thread = threading.Thread(target=train)
        thread.start()
        try:
            yield times
        finally:
            stop.set()
            thread.join()


def measure_beside(trainer: Trainer, loads: list[tuple[Load, int]], seconds: int) -> None:
    """The trainer's time alone is the mean of the spells before and after a load."""

    def alone() -> float:
        with trainer.running() as times:
            time.sleep(seconds / 2)
        return statistics.median(times)

    print(f"\nBeside a trainer\n{HEADING}{'trainer ms':>12}{'alone':>8}{'slowed':>8}")
    before = alone()
    for load, connections in loads:
        with trainer.running() as times:
            row = load.run(connections, seconds)
        beside, after = statistics.median(times), alone()
        usual, before = (before + after) / 2, after
        print(f"{row}{beside:>12.2f}{usual:>8.2f}{beside / usual - 1:>8.1%}", flush=True)


def calls_of_size(size: int, random: np.random.Generator) -> dict[str, dict[str, Any]]:
    """Returns a call of several ops whose inputs and outputs come to about so many bytes."""

    def floats(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    order, side = int((size / 8) ** 0.5), int((size / 12) ** 0.5)
    a = positive_definite(random, order).astype(np.float32)
    return {
        "cholesky": {"a": a},
        "spd_solve": {
            "a": positive_definite(random, size // 640, 8),
            "b": np.ones((size // 640, 8)),
        },
        "cholesky_inverse": {"factor": np.linalg.cholesky(a)},
        "linear": {"x": floats(side, side), "weight": floats(side, side)},
        "quantize": {"x": floats(size // 5)},
        "int8_quantize": {"x": floats(size // 320, 64)},
        "estimate_quantiles": {"x": floats(size // 4)},
        "mul": {"a": floats(size // 12), "b": floats(size // 12)},
    }


def median_microseconds(line: RawSocket, request: bytes) -> float:
    times = []
    for _ in range(30):
        begin = time.perf_counter()
        line.exchange(request)
        times.append(1e6 * (time.perf_counter() - begin))
    return statistics.median(times)


def measure_sizes(urls: list[str], random: np.random.Generator) -> None:
    sizes = [4, 16, 32, 64, 128, 256]
    print("\nMicroseconds on the host / on the device, by KiB of tensors, sent as safetensors")
    print(" " * 20 + "".join(f"{size:>12}" for size in sizes))
    calls = [calls_of_size(size << 10, random) for size in sizes]
    with ExitStack() as stack:
        lines = [stack.enter_context(closing(RawSocket(url))) for url in urls]
        for op in calls[0]:
            cells = []
            for call in calls:
                request = lines[0].encode(f"/v1/ops/{op}", safetensors.numpy.save(call[op]))
                cells.append(
                    "/".join(f"{median_microseconds(line, request):.0f}" for line in lines)
                )
            print(f"{op:<20}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def read_options() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="of each load")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = read_options()
    random = np.random.default_rng(options.seed)
    with (
        daemon_process(options) as (_, usual),
        daemon_process(options, "--max-host-call", "0") as (_, device),
        daemon_process(options, "--max-host-call", "1MiB") as (_, roomy),
    ):
        on_host, on_device, resident, _ = loads = make_loads(usual, device, random)
        measure_rates(loads, options.seconds)
        measure_sizes([roomy, device], random)
        beside = [(on_host, 1), (on_host, 32), (on_device, 1), (resident, 1), (resident, 32)]
        measure_beside(Trainer(options.backend), beside, options.seconds)


if __name__ == "__main__":
    main()
