"""Within a process, a name belongs to the optimizer that was made for it last."""

import os
import weakref
from collections.abc import Iterable

from torch import Tensor

from .._client import Client
from ._addresses import can_move
from ._members import is_dtensor


class Ownership:
    """Outlives its optimizer, as the model on the daemon's memory may."""

    def __init__(self) -> None:
        self.ended = False
        self.remote_id: str | None = None
        self._params: list[weakref.ref[Tensor]] = []
        self._addresses: list[int] = []
        self._mapped = False
        self._process = os.getpid()

    def record(self, params: Iterable[Tensor], *, mapped: bool) -> None:
        params = list(params)
        self._params = [weakref.ref(param) for param in params]
        self._addresses = [0 if is_dtensor(param) else param.data_ptr() for param in params]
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

    def outlive_claim(self) -> None:
        """The optimizer has been collected, so another process may soon step this memory. A
        parameter that has moved since is another optimizer's, or the script's own."""
        if not self._mapped or self._process != os.getpid():
            return
        params = [
            (param, at)
            for ref, at in zip(self._params, self._addresses, strict=True)
            if at and (param := ref()) is not None
        ]
        leaving = set(map(id, can_move([param for param, at in params if param.data_ptr() == at])))
        self.leave_memory(staying=(param for param, _ in params if id(param) not in leaving))


_owners: dict[tuple[str, str, str], Ownership] = {}


def _key(client: Client, name: str) -> tuple[str, str, str]:
    return client.url, client.name, name


def has_trained(client: Client, name: str, remote_id: str, params: Iterable[Tensor]) -> bool:
    """Whether this process has had that optimizer of the daemon's over any of these parameters."""
    last = _owners.get(_key(client, name))
    if last is None or last.remote_id != remote_id:
        return False
    return not {id(reference()) for reference in last._params}.isdisjoint(map(id, params))
