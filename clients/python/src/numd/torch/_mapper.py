"""Asks the daemon for the descriptors of its slabs, and finds out whether that can work."""

import os
import select
import socket
from contextlib import ExitStack, closing, suppress
from typing import ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from .._buffers import MapInfo
from .._client import Client
from .._errors import Conflict, NotFound
from .._mapping import ask_for_lease, redeem
from ._memory import Slab


class Mapper:
    """Maps one client's buffers onto one device. What cannot be mapped is an OSError."""

    def __init__(self, client: Client, device: torch.device) -> None:
        self.device = device
        self._client = client
        self._slabs: WeakValueDictionary[str, Slab] = WeakValueDictionary()
        self._leases: WeakKeyDictionary[Slab, _Lease] = WeakKeyDictionary()

    def probe(self, name: str) -> None:
        """Maps a buffer made for the purpose, which is the only sure test."""
        try:
            self.map(name, torch.float32, torch.Size([1]))
        finally:
            with suppress(NotFound):
                self._client.delete(name)

    def map(self, name: str, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        """The buffer's own memory. A missing one is created as zeros."""
        try:
            info = self._client.mapping(name)
        except NotFound:
            info = self._client.mapping(self._client.zeros(name, shape, dtype, mappable=True))
        except Conflict:
            plain = self._client.buffer(name)
            info = self._client.mapping(self._client.put(name, plain, mappable=True))
        slab = self._slabs.get(info.slab)
        if slab is None:
            _check_device(info, self.device)
            with ExitStack() as lasting:
                lease = lasting.enter_context(closing(self._lease(info)))
                try:
                    slab = Slab(lease.descriptor, info.slab_bytes, self.device, lasting)
                finally:
                    os.close(lease.descriptor)
            self._slabs[info.slab], self._leases[slab] = slab, lease
        else:
            self._leases[slab].extend(info)
        return slab.tensor(info.offset, dtype, shape)

    def _lease(self, info: MapInfo) -> "_Lease":
        try:
            return _Lease(info)
        except OSError:
            self._client.info()  # If the daemon has just stopped, that is the error to report.
            raise


def _check_device(info: MapInfo, device: torch.device) -> None:
    theirs = {"memfd": "the CPU", "cuda_vmm": info.device_uuid}.get(info.kind, info.kind)
    if device.type == "cuda":
        ours = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    else:
        ours = "the CPU" if device.type == "cpu" else str(device)
    if ours != theirs:
        raise OSError(f"the parameters are on {ours}, and numd computes on {theirs}")


class _Lease:
    """Gets a slab's descriptor, which the caller closes, and stays connected to the daemon.

    The daemon reuses none of the buffers' memory until every copy of the connection is closed, so
    a forked process keeps its weights too, and one that dies holds on to nothing.
    """

    _open: ClassVar[dict["_Lease", socket.socket]] = {}

    def __init__(self, info: MapInfo) -> None:
        self._close_ended()
        self.descriptor, self._connection = redeem(info.socket, info.ticket)
        if self._connection:
            self._open[self] = self._connection

    def extend(self, info: MapInfo) -> None:
        """Covers another buffer of the slab. If that fails, its memory is just never reused."""
        if self._connection:
            with suppress(OSError):
                ask_for_lease(self._connection, info.ticket)

    def close(self) -> None:
        self._open.pop(self, None)
        if self._connection:
            self._connection.close()

    @classmethod
    def _close_ended(cls) -> None:
        """The daemon hangs up when a slab goes, so a model that is kept costs no descriptor."""
        leases = {connection.fileno(): lease for lease, connection in cls._open.copy().items()}
        leases.pop(-1, None)  # which another thread has just closed
        ended = select.poll()
        for descriptor in leases:
            ended.register(descriptor, select.POLLHUP)
        for descriptor, _ in ended.poll(0):
            leases[descriptor].close()
