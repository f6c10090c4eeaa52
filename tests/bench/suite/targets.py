"""Holds Cholesky calls from Python against the targets that are set for them."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from .cases import CASES
from .contests import contest_of_calls, delete_buffers
from .draws import Draw
from .interfaces import INTERFACES, Daemon
from .timing import take_turns

TENSOR_MILLISECONDS = 0.7  # A tensor's call may take this and two copies more than a resident one.
TORCH_MILLISECONDS = 2.0  # In f32, a tensor's call beats torch wherever torch takes this long.
PYTHON_MILLISECONDS = 0.1  # A resident call may take this much more than on a raw socket.
NUMPY_BYTES = 10_000_000
NUMPY_MEAN_RATIO = 0.5
# For each back end, the elements of the smallest and the largest batch, as powers of two.
DEVICE_POWERS = {"cuda": (5, 27), "cpu": (5, 19)}
NUMPY_POWERS = {"cuda": (21.5, 25), "cpu": (21.5, 22)}

DrawBetween = Callable[[str, tuple[float, float]], Draw]


@dataclass(frozen=True)
class Batch:
    """`times` holds the milliseconds of each interface and of each of the `peers`."""

    label: str
    a: torch.Size
    dtype: torch.dtype
    times: dict[str, float]
    peers: list[str]

    @property
    def nbytes(self) -> int:
        return self.a.numel() * self.dtype.itemsize


def measure(daemon: Daemon, case: str, draw: Draw, interfaces: list[str], deadline: float) -> Batch:
    """The peers are those of the last interface."""
    call = CASES[case](draw)
    a = call.inputs["a"]
    copy = torch.empty_like(a)
    sides = {"copies": lambda: (copy.copy_(a), copy.copy_(a))}
    with ExitStack() as stack:
        stack.callback(delete_buffers, daemon)
        for name in interfaces:
            contest = contest_of_calls(INTERFACES[name](daemon, stack), "cholesky", call)
            sides[name] = contest.ours
        times = take_turns({**sides, **contest.peers}, contest.peers, daemon.device, deadline)
    label = f"f{8 * a.itemsize} {len(a)}x{a.shape[1]}"
    return Batch(label, a.shape, a.dtype, times, list(contest.peers))


def measure_range(
    daemon: Daemon,
    draw_between: DrawBetween,
    powers: tuple[float, float],
    interfaces: list[str],
    count: int,
    seconds: float,
) -> Iterator[Batch]:
    """Draws one batch from each of `count` equal parts of the range. Every third is f64."""
    end = time.monotonic() + seconds
    low, width = powers[0], (powers[1] - powers[0]) / count
    for i in range(count):
        draw = draw_between(f"{interfaces[-1]} {i}", (low + i * width, low + (i + 1) * width))
        now = time.monotonic()
        case = "cholesky/f64" if i % 3 == 1 else "cholesky"
        yield measure(daemon, case, draw, interfaces, now + (end - now) / (count - i))


def line(label: str, *cells: float | str) -> str:
    """Numbers are milliseconds, and are shown as microseconds."""
    texts = (cell if isinstance(cell, str) else f"{1e3 * cell:,.0f}" for cell in cells)
    return f"{label:20}" + "".join(f"{text:>10}" for text in texts)


def verdict(claim: str, outcomes: list[bool]) -> str:
    word = "met" if all(outcomes) else "MISSED"
    return f"{word if outcomes else 'untried'}: {claim}, on {sum(outcomes)} of {len(outcomes)}"


def on_device(
    daemon: Daemon, draw_between: DrawBetween, count: int, seconds: float
) -> Iterator[str]:
    names = ["socket", "resident", "tensor"]
    yield line("batch x n, µs", *names, "torch", "Python's", "tensor's", "allowed")
    lean, direct, ahead = [], [], []
    powers = DEVICE_POWERS[daemon.device]
    for batch in measure_range(daemon, draw_between, powers, names, count, seconds):
        socket, resident, tensor, peer = (batch.times[name] for name in (*names, "torch"))
        allowed = TENSOR_MILLISECONDS + batch.times["copies"]
        lean.append(resident - socket <= PYTHON_MILLISECONDS)
        direct.append(tensor - resident <= allowed)
        if batch.dtype == torch.float32 and peer >= TORCH_MILLISECONDS:
            ahead.append(tensor < peer)
        extras = (resident - socket, tensor - resident)
        yield line(batch.label, socket, resident, tensor, peer, *extras, allowed)
    yield verdict(f"a tensor adds at most {TENSOR_MILLISECONDS} ms and two copies", direct)
    yield verdict(f"an f32 tensor beats torch where that takes {TORCH_MILLISECONDS} ms", ahead)
    yield verdict(f"Python adds at most {PYTHON_MILLISECONDS} ms to a raw socket", lean)


def on_host(daemon: Daemon, draw_between: DrawBetween, count: int, seconds: float) -> Iterator[str]:
    yield line("batch x n, µs", "MB", "numpy", "LAPACK", "torch", "ratio")
    ratios = []
    powers = NUMPY_POWERS[daemon.device]
    for batch in measure_range(daemon, draw_between, powers, ["numpy"], count, seconds):
        ours, round_trip = batch.times["numpy"], batch.times["torch"]
        lapack = min(batch.times[name] for name in batch.peers if name != "torch")
        ratio = ours / min(lapack, round_trip)
        if batch.nbytes >= NUMPY_BYTES:
            ratios.append(ratio)
        megabytes = f"{batch.nbytes / 1e6:.0f}"
        yield line(batch.label, megabytes, ours, lapack, round_trip, f"{ratio:.2f}")
    yield verdict("NumPy batches take no longer than the better peer", [r <= 1 for r in ratios])
    if ratios:
        mean = statistics.geometric_mean(ratios)
        claim = f"their geometric mean of {mean:.2f} is at most {NUMPY_MEAN_RATIO}"
        yield verdict(claim, [mean <= NUMPY_MEAN_RATIO])
