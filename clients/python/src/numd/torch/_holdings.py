"""What the daemon holds under an optimizer's name: the optimizer, and the buffers beside it.

The daemon's optimizer is made last and deleted first. So if it exists, the weights beside it are
the ones that its state belongs to, and if it does not, they are leftovers. In the same way, a
parameter that joins gets its buffers first, and they are leftovers until the optimizer lists it.
"""

import gc
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from .._client import Client
from .._errors import NotFound, OutOfMemory, QuotaExceeded
from .._http import Request
from .._optimizer import Optimizer
from ._members import Member

_Result = TypeVar("_Result")


def with_room(make: Callable[[], _Result]) -> _Result:
    """The room may be taken by unnamed optimizers that only await the garbage collector."""
    with suppress(QuotaExceeded, OutOfMemory):
        return make()
    gc.collect()
    return make()


def prefix_of(name: str) -> str:
    """Every buffer under it belongs to the optimizer."""
    return f"torch/{name}/"


def find(client: Client, name: str) -> Optimizer | None:
    try:
        return client.optimizer(name)
    except NotFound:
        return None


def has_silent_owner(client: Client, name: str) -> bool:
    """Whether it is claimed by a process that may yet wake up, as one in a debugger does."""
    listed = client._transport.json(Request("GET", "/v1/runs"))["runs"]
    owners = [
        each["owner"] for each in listed if (each["kind"], each["name"]) == ("optimizer", name)
    ]
    return any(owner and owner["silent"] for owner in owners)


def clear(client: Client, name: str) -> None:
    with suppress(NotFound):  # Other workers may be discarding it too.
        client.optimizer(name).delete()
    _delete_buffers(client, name, keeping=())


def delete_leftovers(client: Client, remote: Optimizer) -> None:
    """Deletes the buffers of parameters that never joined a lone trainer's optimizer."""
    params = remote.describe()["params"]
    _delete_buffers(client, remote.name, {*params, *(f"{name}.grad" for name in params)})


def delete_gradients(client: Client, members: Iterable[Member]) -> None:
    for member in members:
        with suppress(NotFound):
            client.delete(member.grad_name)


def _delete_buffers(client: Client, name: str, keeping: Collection[str]) -> None:
    for buffer in client.buffers(prefix_of(name)):
        if buffer.name not in keeping:
            with suppress(NotFound):
                client.delete(buffer)
