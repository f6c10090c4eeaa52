"""Asks the daemon for the descriptors of its slabs, and finds out whether that can work."""

import os
import socket
from contextlib import suppress
from weakref import WeakValueDictionary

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
            descriptor = _fetch_descriptor(info)
            try:
                slab = self._slabs[info.slab] = Slab(descriptor, info.slab_bytes, self.device)
            finally:
                os.close(descriptor)
        return slab.tensor(info.offset, dtype, shape)


def _check_device(info: MapInfo, device: torch.device) -> None:
    theirs = {"memfd": "the CPU", "cuda_vmm": info.device_uuid}.get(info.kind, info.kind)
    if device.type == "cuda":
        ours = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    else:
        ours = "the CPU" if device.type == "cpu" else str(device)
    if ours != theirs:
        raise OSError(f"the parameters are on {ours}, and numd computes on {theirs}")


def _fetch_descriptor(info: MapInfo) -> int:
    if not hasattr(socket, "recv_fds"):
        raise OSError("this system cannot receive descriptors")
    address = "\0" + info.socket[1:] if info.socket.startswith("@") else info.socket
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_PATIENCE_SECONDS)
            connection.connect(address)
            connection.sendall(f"{info.ticket}\n".encode())
            answer, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_ANSWER, 1)
    except OSError as cause:
        raise OSError(
            f"numd's socket {info.socket} is out of reach, "
            f"as it is from another host or container ({cause})"
        ) from cause
    if not descriptors:
        said = answer.decode(errors="replace").strip()
        raise OSError(f"the socket {info.socket} gave no descriptor, and answered {said!r}")
    return descriptors[0]
