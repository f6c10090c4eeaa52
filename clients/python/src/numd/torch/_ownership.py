"""Within a process, a run belongs to the optimizer that was made for it last."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .._client import Client


class Progress(NamedTuple):
    """How far a run had come in one instance of the daemon."""

    instance: str
    id: str
    steps: int


class Ownership:
    """Outlives its optimizer, as the model on the daemon's memory may."""

    def __init__(self) -> None:
        self.ended = False
        self.progress: Progress | None = None
        self._params: list[weakref.ref[Tensor]] = []
        self._mapped = False

    def record(self, params: Iterable[Tensor], *, mapped: bool) -> None:
        self._params = [weakref.ref(param) for param in params]
        self._mapped = mapped

    def begin(self, client: Client, name: str, params: Iterable[Tensor]) -> None:
        """Ends the run's last ownership. Its parameters, other than these, get their own memory."""
        key = _key(client, name)
        if last := _owners.get(key):
            last._end(staying=set(map(id, params)))
        _owners[key] = self

    def _end(self, staying: set[int]) -> None:
        self.ended = True
        for reference in self._params if self._mapped else ():
            if (param := reference()) is not None and id(param) not in staying:
                param.data = param.detach().clone()
                if param.grad is not None:
                    param.grad = param.grad.detach().clone()


_owners: dict[tuple[str, str, str], Ownership] = {}


def _key(client: Client, name: str) -> tuple[str, str, str]:
    return client.url, client.name, name


def progress_of(client: Client, name: str, params: Iterable[Tensor]) -> Progress | None:
    """How far this process took the run, if it did so with any of these parameters."""
    last = _owners.get(_key(client, name))
    if last is None:
        return None
    trained = {id(reference()) for reference in last._params}
    return None if trained.isdisjoint(map(id, params)) else last.progress
