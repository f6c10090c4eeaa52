"""Copies host memory on several threads.

One core moves a fraction of what the memory can, and far less into pages that it must fault in.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._interrupts import Worker

_PART_BYTES = 2 << 20  # a huge page, which two threads should not both wait to have cleared
_MOST_THREADS = 8

_Pair = tuple[NDArray[Any], NDArray[Any]]
_Parts = deque[_Pair]


def _drain(parts: _Parts) -> None:
    with suppress(IndexError):
        while True:
            np.copyto(*parts.popleft())  # which releases the GIL


class _Helpers:
    """Threads that start when they are first needed, and then sleep between copies."""

    def __init__(self) -> None:
        self.count = 0
        self.calls: SimpleQueue[tuple[_Parts, threading.Lock]] = SimpleQueue()

    def hire(self, wanted: int) -> int:
        """Gives how many there are, up to `wanted`."""
        with suppress(RuntimeError):  # no thread can start: the threads there are do all the work
            while self.count < wanted:
                threading.Thread(target=self._serve, name="numd-copy", daemon=True).start()
                self.count += 1
        return min(self.count, wanted)

    def _serve(self) -> None:
        while True:
            parts, busy = self.calls.get()
            with busy:
                _drain(parts)


_helpers = _Helpers()


def _forget_helpers() -> None:
    global _helpers
    _helpers = _Helpers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


def copy(pairs: Iterable[_Pair]) -> None:
    """Fills each vector from its source. Nothing is written once it returns or raises."""
    parts: _Parts = deque()
    total = 0
    for destination, source in pairs:
        total += source.nbytes
        step = _PART_BYTES // source.itemsize
        for at in range(0, source.size, step):
            parts.append((destination[at : at + step], source[at : at + step]))
    # A transfer's threads each have a copy of their own.
    if total <= _PART_BYTES or isinstance(threading.current_thread(), Worker):
        return _drain(parts)
    threads = min(-(-total // _PART_BYTES), len(os.sched_getaffinity(0)), _MOST_THREADS)
    locks = [threading.Lock() for _ in range(_helpers.hire(threads - 1))]
    try:
        for busy in locks:
            _helpers.calls.put((parts, busy))
        _drain(parts)
    finally:
        parts.clear()  # A helper that comes late finds nothing left.
        for busy in locks:
            with busy:
                pass
