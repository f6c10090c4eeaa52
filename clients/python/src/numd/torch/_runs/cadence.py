"""When the next checkpoint is due."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

from .team import Team

_USUAL_SECONDS = 5.0
_SECONDS_PER_COST = 125  # This keeps the cost at 0.8%, since an estimate can be low.


class Cadence:
    """With `every`, it counts steps. Otherwise it watches the clock, and what checkpoints cost.

    The cost of one is the time that it took, plus the delay of the next iteration, whose optimizer
    step waits for the copy. The lower of the last two costs counts: the first checkpoint makes the
    scratch buffer, and any iteration may be slow for reasons of its own.
    """

    def __init__(
        self, every: int | None, team: Team, step: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock = clock
        self._every = every
        self._team = team
        self._saved_step = step
        self._saved_at = self._ticked_at = clock()
        self._costs = deque([0.0], maxlen=2)
        self._iterations: deque[float] = deque(maxlen=15)
        self._follows_checkpoint = False
        self._ticks_between_votes = self._ticks_to_vote = 1

    def is_due(self, step: int) -> bool:
        """Call this once after each iteration. Every rank gets the same answer."""
        if self._every:
            return step // self._every > self._saved_step // self._every
        remaining = self._tick()
        if self._team.size == 1:
            return remaining <= 0
        self._ticks_to_vote -= 1
        if self._ticks_to_vote > 0:
            return False
        pace = statistics.fmean(self._iterations or [math.inf])
        ticks = max(self._team.gather(remaining / max(pace, 1e-6) if remaining > 0 else -1))
        # The gaps grow only by doubling, in case the first iterations were not like the rest.
        self._ticks_between_votes = max(1, min(math.ceil(ticks), 2 * self._ticks_between_votes))
        self._ticks_to_vote = self._ticks_between_votes
        return ticks < 0

    def note_checkpoint(self, step: int, began: float) -> None:
        self._saved_step = step
        self._saved_at = self._ticked_at = self.clock()
        self._costs.append(self._saved_at - began)
        self._follows_checkpoint = True

    def _tick(self) -> float:
        """The seconds until this rank wants a checkpoint."""
        now = self.clock()
        iteration, self._ticked_at = now - self._ticked_at, now
        if self._follows_checkpoint and self._iterations:
            self._costs[-1] += max(0.0, iteration - statistics.median(self._iterations))
        self._iterations.append(iteration)
        self._follows_checkpoint = False
        return self._saved_at + max(_USUAL_SECONDS, _SECONDS_PER_COST * min(self._costs)) - now
