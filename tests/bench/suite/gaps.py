"""Times cases through interfaces, and lists where numd is furthest behind its peers."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .cases import CASES, subject
from .contests import contest
from .draws import Draw
from .interfaces import INTERFACES, Daemon
from .timing import take_turns

NUMD = "numd"


@dataclass(frozen=True)
class Trial:
    case: str
    size: str
    interface: str


@dataclass(frozen=True)
class Row:
    """The times are in milliseconds, and `peer` is the quickest peer."""

    trial: Trial
    shape: str
    ours: float
    theirs: float
    peer: str

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def __str__(self) -> str:
        trial = self.trial
        return (
            f"{self.ratio:7.2f} {1e3 * self.ours:10,.0f} {1e3 * self.theirs:10,.0f}  "
            f"{trial.interface:9}{trial.size:7}{trial.case:22}{self.peer:15}{self.shape}"
        )


HEADING = f"{'ratio':>7} {'numd, µs':>10} {'peer, µs':>10}  {'through':9}{'size':7}{'case':22}peer"


def trials_of(cases: Iterable[str], sizes: Iterable[str], interfaces: Iterable[str]) -> list[Trial]:
    return [
        Trial(case, size, interface)
        for case in cases
        for size in sizes
        for interface in interfaces
        if size in INTERFACES[interface].sizes
    ]


def measure(daemon: Daemon, trial: Trial, draw: Draw, deadline: float) -> Row:
    problem = CASES[trial.case](draw)
    with contest(daemon, INTERFACES[trial.interface], subject(trial.case), problem) as sides:
        times = take_turns({NUMD: sides.ours, **sides.peers}, sides.peers, daemon.device, deadline)
    peer = min(sides.peers, key=times.__getitem__)
    return Row(trial, str(draw), times[NUMD], times[peer], peer)


def measure_all(
    daemon: Daemon, trials: list[Trial], draw_for: Callable[[Trial], Draw], seconds: float
) -> Iterator[Row | str]:
    """Yields a row or a failure for each trial, until the time is up. They share it evenly."""
    end = time.monotonic() + seconds
    for done, trial in enumerate(trials):
        if (now := time.monotonic()) > end:
            return
        draw = draw_for(trial)
        try:
            yield measure(daemon, trial, draw, now + (end - now) / (len(trials) - done))
        except Exception as failure:
            yield f"{trial.case} through {trial.interface}, {draw}: {failure!r}"


def summary(rows: list[Row], sizes: list[str]) -> Iterator[str]:
    """A table of the ratios' geometric means, with the number of cases that numd wins."""
    yield f"{'numd / peer':12}" + "".join(f"{size:>20}" for size in sizes)
    for interface in INTERFACES:
        cells = [
            [
                row.ratio
                for row in rows
                if (row.trial.interface, row.trial.size) == (interface, size)
            ]
            for size in sizes
        ]
        if any(cells):
            yield f"{interface:12}" + "".join(f"{describe(ratios):>20}" for ratios in cells)


def describe(ratios: list[float]) -> str:
    if not ratios:
        return ""
    wins = sum(ratio < 1 for ratio in ratios)
    return f"{statistics.geometric_mean(ratios):.2f} (wins {wins}/{len(ratios)})"
