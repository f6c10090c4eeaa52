"""Passes Ctrl-C on to the threads that work for the caller, since Python raises it in only one."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

_UNGUARDED = nullcontext()


def hang_up(connection: socket.socket) -> None:
    """The daemon sees this at once. It does not see a close while a forked child has a copy."""
    with suppress(OSError):
        # A TLS socket's own method would take its state from under a thread that is reading.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Worker(threading.Thread):
    """A thread that does part of another's work."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="numd-transfer", daemon=True)
        self.interrupted = False
        self.connection: socket.socket | None = None

    def interrupt(self) -> None:
        """Its `interruptible` blocks raise KeyboardInterrupt from now on. Others run as usual."""
        self.interrupted = True
        if connection := self.connection:
            hang_up(connection)


def interruptible(connection: socket.socket) -> AbstractContextManager[None]:
    """For a block that may wait long on that connection."""
    worker = threading.current_thread()
    return _guarded(worker, connection) if isinstance(worker, Worker) else _UNGUARDED


@contextmanager
def _guarded(worker: Worker, connection: socket.socket) -> Iterator[None]:
    worker.connection = connection
    try:
        if worker.interrupted:
            hang_up(connection)
        yield
    finally:
        worker.connection = None
        if worker.interrupted:
            raise KeyboardInterrupt
