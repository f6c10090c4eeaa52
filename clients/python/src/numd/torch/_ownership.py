"""Within a process, a name belongs to the optimizer that was made for it last."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from .._client import Client
from ._members import is_dtensor


class Ownership:
    """Outlives its optimizer, as the model on the daemon's memory may."""

    def __init__(self) -> None:
        self.ended = False
        self.remote_id: str | None = None
        self._params: list[weakref.ref[Tensor]] = []
        self._mapped = False

    def record(self, params: Iterable[Tensor], *, mapped: bool) -> None:
        self._params = [weakref.ref(param) for param in params]
        self._mapped = mapped

    def begin(self, client: Client, name: str, params: Iterable[Tensor]) -> None:
        """Ends the name's last ownership. Its other parameters get memory of their own."""
        key = _key(client, name)
        if last := _owners.get(key):
            last.ended = True
            last.leave_memory(staying=params)
        _owners[key] = self

    def leave_memory(self, staying: Iterable[Tensor] = ()) -> None:
        """Moves the model off the daemon's memory, which is someone else's from now on."""
        kept = set(map(id, staying))
        for reference in self._params if self._mapped else ():
            param = reference()
            if param is not None and id(param) not in kept and not is_dtensor(param):
                param.data = param.detach().clone()
                if param.grad is not None:
                    param.grad = param.grad.detach().clone()
        self._mapped = False


_owners: dict[tuple[str, str, str], Ownership] = {}


def _key(client: Client, name: str) -> tuple[str, str, str]:
    return client.url, client.name, name


def has_trained(client: Client, name: str, remote_id: str, params: Iterable[Tensor]) -> bool:
    """Whether this process has had that optimizer of the daemon's over any of these parameters."""
    last = _owners.get(_key(client, name))
    if last is None or last.remote_id != remote_id:
        return False
    return not {id(reference()) for reference in last._params}.isdisjoint(map(id, params))
