"""Asks the daemon for the descriptors of its slabs, and finds out whether that can work."""

import os
import re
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
from ._memory import Slab

_PATIENCE_SECONDS = 30.0
_LONGEST_ANSWER = 1024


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

    _open: ClassVar[set["_Lease"]] = set()

    def __init__(self, info: MapInfo) -> None:
        if not hasattr(socket, "recv_fds"):
            raise OSError("this system cannot receive descriptors")
        self._close_ended()
        self._connection = socket.socket(socket.AF_UNIX)
        try:
            self._connection.settimeout(_PATIENCE_SECONDS)
            self._connection.connect(re.sub("^@", "\0", info.socket))
            self._send(info)
            answer, descriptors, _, _ = socket.recv_fds(self._connection, _LONGEST_ANSWER, 1)
        except OSError as cause:
            self.close()
            raise OSError(
                f"numd's socket {info.socket} is out of reach, "
                f"as it is from another host or container ({cause})"
            ) from cause
        if descriptors and answer == b"leased\n":
            self._open.add(self)
        else:
            self.close()
        if not descriptors and answer in (b"ok\n", b"leased\n"):
            raise OSError("this process cannot receive a descriptor; it may have too many open")
        if not descriptors:
            said = answer.decode(errors="replace").strip()
            raise OSError(f"the socket {info.socket} gave no descriptor, and answered {said!r}")
        self.descriptor: int = descriptors[0]

    def extend(self, info: MapInfo) -> None:
        """Covers another buffer of the slab. If that fails, its memory is just never reused."""
        with suppress(OSError):
            self._send(info)

    def close(self) -> None:
        self._open.discard(self)
        self._connection.close()

    @classmethod
    def _close_ended(cls) -> None:
        """The daemon hangs up when a slab goes, so a model that is kept costs no descriptor."""
        leases = {lease._connection.fileno(): lease for lease in cls._open.copy()}
        leases.pop(-1, None)  # which another thread has just closed
        ended = select.poll()
        for descriptor in leases:
            ended.register(descriptor, select.POLLHUP)
        for descriptor, _ in ended.poll(0):
            leases[descriptor].close()

    def _send(self, info: MapInfo) -> None:
        self._connection.sendall(f"lease {info.ticket}\n".encode())
