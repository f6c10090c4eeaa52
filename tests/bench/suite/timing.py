"""Times several ways of doing the same work, which take turns."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from harness import milliseconds

FEWEST_ROUNDS, MOST_ROUNDS = 3, 25
TURN_MILLISECONDS = 1.0
LONG_MILLISECONDS = 10.0

Work = Callable[[], Any]


def take_turn(work: Work, device: str) -> list[float]:
    """The first call pays for the card's change of process, so it counts only if it is long."""
    first = milliseconds(work, device)[0]
    if first > LONG_MILLISECONDS:
        return [first]
    times: list[float] = []
    while sum(times) < TURN_MILLISECONDS:
        times.append(milliseconds(work, device)[0])
    return times


def take_turns(
    sides: Mapping[str, Work], rivals: Collection[str], device: str, deadline: float
) -> dict[str, float]:
    """The median milliseconds of each side, over as many rounds as end by about the deadline.

    Only the quickest of the `rivals` matters, so one that is far behind takes no further turn.
    """
    times: dict[str, list[float]] = {name: [] for name in sides}
    running = dict(sides)
    for round_ in range(MOST_ROUNDS):
        if round_ >= FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for name, work in running.items():
            times[name] += take_turn(work, device)
        best = min(min(times[name]) for name in rivals)
        for name in rivals:
            if min(times[name]) > 2 * best + LONG_MILLISECONDS:
                running.pop(name, None)
    return {name: statistics.median(each) for name, each in times.items()}
