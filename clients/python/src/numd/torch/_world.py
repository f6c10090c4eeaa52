"""Several processes that share one optimizer: which of them this is, and whose turn it is."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from .._client import Client
from .._errors import Error, Exists
from ._options import CommonOptions

_LEASE_SECONDS = 20.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class World:
    """`worker` is None for a trainer that is alone."""

    size: int = 1
    worker: int | None = None
    timeout: float | None = None

    @property
    def suffix(self) -> str:
        """Ends the names of what each worker has to itself."""
        return "" if self.worker is None else f".{self.worker}"

    @property
    def settings(self) -> dict[str, Any]:
        """Its part of the optimizer's definition."""
        return {} if self.worker is None else {"workers": self.size, "timeout": self.timeout}

    @contextmanager
    def starting(self, client: Client, name: str) -> Iterator[None]:
        """One worker at a time runs the block, so it finds the others either settled or gone."""
        if self.worker is None:
            yield
            return
        lease = f"torch/{name}.starting"
        while not _take(client, lease):
            time.sleep(_POLL_SECONDS)
        with _keeping(client, lease):
            yield


def _take(client: Client, lease: str) -> bool:
    try:
        client.zeros(lease, (), ttl=_LEASE_SECONDS, replace=False)
    except Exists:
        return False
    return True


@contextmanager
def _keeping(client: Client, lease: str) -> Iterator[None]:
    """Reading a buffer puts off its expiry, so the lease runs out only if this process dies."""
    over = threading.Event()

    def renew() -> None:
        while not over.wait(_LEASE_SECONDS / 10):
            with suppress(Error):
                client.get(lease)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        with suppress(Error):
            client.delete(lease)


def world_of(options: CommonOptions) -> World:
    size, worker = options.get("workers", 1), options.get("worker")
    if size == "env":
        size = _from_environment("WORLD_SIZE")
        worker = _from_environment("RANK") if worker is None else worker
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"workers must be a count of processes or 'env', not {size!r}")
    if size == 1 and not worker:
        return World()
    if not isinstance(worker, int) or not 0 <= worker < size:
        raise ValueError(f"with workers={size}, worker must be 0 to {size - 1}, not {worker!r}")
    if options.get("name") is None:
        raise ValueError("workers find each other by the optimizer's name, so give them one")
    if options.get("resume") not in (None, True):
        raise ValueError(
            "with resume=False each worker would discard the optimizer that the others have "
            "joined; give a new name, or discard the old optimizer before the workers start"
        )
    return World(size, worker, options.get("timeout"))


def _from_environment(variable: str) -> int:
    value = os.environ.get(variable, "")
    if not value.isdecimal():
        raise ValueError(f"workers='env' needs a number in {variable}, which torchrun sets")
    return int(value)
