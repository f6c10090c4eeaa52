"""What the daemon holds under an optimizer's name: the optimizer, and the buffers beside it.

The daemon's optimizer is made last and deleted first. So if it exists, the weights beside it are
the ones that its state belongs to, and if it does not, they are leftovers. In the same way, a
parameter that joins gets its buffers first, and they are leftovers until the optimizer lists it.
"""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from .._client import Client
from .._errors import Error, NotFound, OutOfMemory, QuotaExceeded
from .._http import Request
from .._optimizer import Optimizer
from ._members import Member

_Result = TypeVar("_Result")

_MOST_NAMED = 3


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
    owners = [each["owner"] for each in _listed(client) if each["name"] == name]
    return any(owner and owner["silent"] for owner in owners)


@contextmanager
def naming_idle_optimizers(client: Client) -> Iterator[None]:
    """Adds to a refusal for lack of room the largest optimizers that no live process is using."""
    try:
        yield
    except (QuotaExceeded, OutOfMemory) as refusal:
        with suppress(Error):
            idle = [e for e in _listed(client) if not e["owner"] or e["owner"]["silent"]]
            idle.sort(key=lambda each: -each["device_bytes"])
            if shown := ", ".join(map(_described, idle[:_MOST_NAMED])):
                remedy = f"`numctl run rm NAME` frees an optimizer that is idle, such as {shown}"
                refusal.args = (f"{refusal}. {remedy}",)
        raise


def _listed(client: Client) -> list[dict[str, Any]]:
    runs = client._transport.json(Request("GET", "/v1/runs"))["runs"]
    return [each for each in runs if each["kind"] == "optimizer"]


def _described(listed: Mapping[str, Any]) -> str:
    size = f"{listed['device_bytes'] / 2**20:.0f} MiB"
    if owner := listed["owner"]:
        size += f", of the silent process {owner['process']} on {owner['host']}"
    return f"{listed['name']} ({size})"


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
