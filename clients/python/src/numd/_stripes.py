"""Spreads work over a client's connections.

One connection is bound by one core at each end, so several are several times as fast.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from ._http import Transport
from ._interrupts import Worker

STRIPE_BYTES = 16 << 20  # below this, the extra requests and threads cost more than they save
_SMALLEST_PIECE = 2 << 20
_LARGEST_PIECE = 32 << 20  # an uploaded piece counts against the quota until it is applied
_PAGE = 4096
_PARTS_A_CONNECTION = 4

Task = TypeVar("Task")


def worth_striping(transport: Transport, nbytes: int) -> bool:
    is_large = transport.connections > 1 and nbytes >= STRIPE_BYTES
    return is_large and not transport.staging.takes_whole(nbytes)


def pieces(begin: int, end: int, connections: int) -> list[slice]:
    """Whole pages, in a size that gives every connection the same number of pieces."""
    rounds = max(-((begin - end) // (connections * _LARGEST_PIECE)), 1)
    size = max(-((begin - end) // (rounds * connections * _PAGE)) * _PAGE, _SMALLEST_PIECE)
    return [slice(at, min(at + size, end)) for at in range(begin, end, size)]


def overlapped_bytes(total: int, connections: int, smallest: int) -> int:
    """The size of a part that is worked on as well as moved.

    Each connection gets several, so that some are moving while others are being worked on.
    """
    return min(max(total // (_PARTS_A_CONNECTION * connections), smallest), STRIPE_BYTES)


def run(work: Callable[[Task], object], tasks: Iterable[Task], connections: int) -> None:
    """Does every task, on the calling thread and on up to `connections` - 1 others.

    After a failure no further task starts, but those under way run to their end, so that neither
    the daemon nor the caller's memory is in use once the first failure is raised. After Ctrl-C,
    a task does not wait for the daemon to compute.
    """
    waiting = deque(tasks)
    failures: list[BaseException] = []
    caller = threading.current_thread()

    def drain() -> None:
        while not failures:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            try:
                work(task)
            except BaseException as failure:
                if not isinstance(failure, Exception) and threading.current_thread() is caller:
                    raise
                failures.append(failure)

    threads = []
    try:
        with suppress(RuntimeError):  # no thread can start: the threads there are do all the work
            for _ in range(min(connections, len(waiting)) - 1):
                thread = Worker(drain)
                thread.start()
                threads.append(thread)
        drain()
        for thread in threads:
            thread.join()
    except BaseException as interrupt:
        failures.insert(0, interrupt)
        for thread in threads:
            thread.interrupt()
        for thread in threads:
            thread.join()
    if failures:
        del failures[1:]
        raise failures.pop()
