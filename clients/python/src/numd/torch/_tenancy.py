"""Within a process, a run belongs to the optimizer that was made for it last."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from .._client import Client


class Tenancy:
    """Outlives its optimizer, as the model on the daemon's memory may."""

    def __init__(self) -> None:
        self.ended = False
        self._mapped: list[weakref.ref[Tensor]] = []

    def record(self, mapped: Iterable[Tensor]) -> None:
        self._mapped = [weakref.ref(param) for param in mapped]

    def begin(self, client: Client, name: str, params: Iterable[Tensor]) -> None:
        """Ends the run's last tenancy. Its parameters, other than these, get their own memory."""
        key = (client.url, client.name, name)
        if last := _tenancies.get(key):
            last._end(staying=set(map(id, params)))
        _tenancies[key] = self

    def _end(self, staying: set[int]) -> None:
        self.ended = True
        for reference in self._mapped:
            if (param := reference()) is not None and id(param) not in staying:
                param.data = param.detach().clone()
                if param.grad is not None:
                    param.grad = param.grad.detach().clone()


_tenancies: dict[tuple[str, str, str], Tenancy] = {}
