"""A mapped buffer through which tensors pass between the trainer and a checkpoint."""

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..._client import Client
from ..._errors import Conflict, Error, OutOfMemory, QuotaExceeded, TooLarge
from .._mapper import Mapper

_ALIGNMENT = 256
_NO_ROOM = (OutOfMemory, QuotaExceeded, TooLarge)


class Slot(NamedTuple):
    offset: int
    view: Tensor


class NoRoom(Exception):
    """The daemon cannot spare the device memory just now."""


class Scratch:
    """It exists only from its first use until it is freed, and grows as needed."""

    def __init__(self, client: Client, prefix: str, *, enabled: bool) -> None:
        self.name = f"{prefix}scratch.{secrets.token_hex(4)}"
        self._client = client
        self._enabled = enabled
        self._mappable: dict[torch.device, bool] = {}
        self._memory: Tensor | None = None

    def device_among(self, tensors: Iterable[Tensor]) -> torch.device | None:
        """The one that is the daemon's, if this process can map memory there."""
        sizes: Counter[torch.device] = Counter()
        for tensor in tensors if self._enabled else ():
            sizes[tensor.device] += tensor.nbytes
        return next((device for device, _ in sizes.most_common() if self._probe(device)), None)

    def _probe(self, device: torch.device) -> bool:
        if device not in self._mappable:
            try:
                Mapper(self._client, device).probe(f"{self.name}.probe")
                self._mappable[device] = True
            except _NO_ROOM as cause:
                raise NoRoom from cause
            except ConnectionError:  # of HTTP, over which nothing can be sent either
                raise
            except (OSError, Conflict):
                self._mappable[device] = False
        return self._mappable[device]

    def lay_out(
        self, device: torch.device, specs: Sequence[tuple[torch.dtype, torch.Size]]
    ) -> list[Slot]:
        """A slot for each tensor. Slots that were given before must no longer be in use."""
        offsets = [0]
        for dtype, shape in specs:
            size = shape.numel() * dtype.itemsize
            offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
        memory = self._reserve(device, offsets[-1])
        return [
            Slot(offset, memory[offset:].view(dtype)[: shape.numel()].view(shape))
            for offset, (dtype, shape) in zip(offsets, specs, strict=False)
        ]

    def _reserve(self, device: torch.device, size: int) -> Tensor:
        if self._memory is None or self._memory.device != device or self._memory.numel() < size:
            self.free()
            try:
                shape = torch.Size([size])
                self._memory = Mapper(self._client, device).map(self.name, torch.uint8, shape)
            except ConnectionError:
                raise
            except (*_NO_ROOM, OSError) as cause:
                self._delete()
                raise NoRoom from cause
        return self._memory

    def free(self) -> None:
        """The daemon first finishes any copy from it. If this fails, the claim's end frees it."""
        if self._memory is not None:
            self._memory = None
            self._delete()

    def forget(self) -> None:
        """A daemon that has restarted no longer has it."""
        self._memory = None
        self._mappable.clear()

    def _delete(self) -> None:
        with suppress(Error):
            self._client.delete(self.name)


def synchronize(device: torch.device) -> None:
    """Waits for the work in the current stream, after which the daemon sees what it wrote."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
