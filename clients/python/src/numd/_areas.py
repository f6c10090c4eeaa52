"""Staging areas as this process maps them: in the host's memory, or in a GPU's.

An area holds the tensors of one request, and then those of its reply, in the order in which they
would have travelled and each at the next aligned offset. Results are always copied out of it.
"""

import atexit
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from . import _copies
from ._errors import BadReply
from ._interrupts import hang_up
from ._mapping import Window, map_cuda, map_host, redeem, undo_when_collected
from ._pages import keep_from_children
from ._tensors import Array, Bytes, CudaTensor, HostTensor, Sink, Spec, torch_dtype

_ALIGNMENT = 256
_KEPT_VIEWS = 64
_UNMAPPING_SECONDS = 5

_leases: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_leases() -> None:
    """A child that kept a copy of a lease would keep the area of a parent that has died."""
    for lease in list(_leases):
        lease.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_leases)


_watchers: "weakref.WeakKeyDictionary[threading.Thread, weakref.ref[Area]]"
_watchers = weakref.WeakKeyDictionary()
_kept_at_exit: "list[Area]" = []


@atexit.register
def _keep_areas() -> None:
    """torch crashes an ending interpreter if a daemon thread is freeing a tensor. So from here on
    no watcher is the last to hold its area, and one that already was gets time to finish."""
    for thread, reference in list(_watchers.items()):
        if (area := reference()) is not None:
            _kept_at_exit.append(area)
        elif thread.is_alive():
            thread.join(_UNMAPPING_SECONDS)


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


class Area:
    """An area in the host's memory. What cannot be mapped is an OSError.

    It stays mapped for as long as anything views it, whatever becomes of the daemon's side.
    """

    def __init__(self, offer: Mapping[str, Any], when_gone: Callable[["Area"], None]) -> None:
        """Another thread calls `when_gone` once either side has let go of the area."""
        self.id: str = offer["id"]
        self.size: int = offer["bytes"]
        self.process = os.getpid()
        self.is_gone = False
        self._next = 0
        descriptor, lease = redeem(offer["socket"], offer["ticket"])
        with ExitStack() as on_failure:
            try:
                if lease is None:
                    raise OSError("numd has no lease to spare")
                self._lease = on_failure.enter_context(lease)
                _leases.add(lease)
                self._map(descriptor)
            finally:
                os.close(descriptor)
            watcher = threading.Thread(
                target=self._watch, args=(when_gone,), name="numd-lease", daemon=True
            )
            _watchers[watcher] = weakref.ref(self)
            try:
                watcher.start()
            except RuntimeError as cause:
                raise OSError("no thread can start") from cause
            on_failure.pop_all()

    def close(self) -> None:
        """Lets the daemon free it."""
        self.is_gone = True
        if self.process == os.getpid():
            hang_up(self._lease)

    def fill(self, tensors: Sequence[HostTensor]) -> int:
        """Writes a request's tensors, and gives the offset at which they end."""
        self.seek(0)
        _copies.copy((self._memory[self._span(t.nbytes)], t.data) for t in tensors)
        return self._next

    def seek(self, offset: int) -> None:
        self._next = offset

    def readinto(self, into: memoryview) -> int:
        """Copies the next tensor's bytes."""
        _copies.copy([(np.asarray(into), self._memory[self._span(len(into))])])
        return len(into)

    def deliver(self, sink: Sink, spec: Spec) -> Array:
        """Gives what the sink makes of the next tensor."""
        self.readinto(sink.open(spec).data)
        return sink.finish()

    def settle(self) -> None:
        """Returns once no copy to or from the area is under way."""

    def _span(self, nbytes: int) -> slice:
        begin = aligned(self._next)
        self._next = begin + nbytes
        if not 0 <= begin <= self._next <= self.size:
            raise BadReply("the reply's tensors lie outside its staging area")
        return slice(begin, self._next)

    def _map(self, descriptor: int) -> None:
        self._memory: Bytes = np.asarray(self._window(descriptor, None))
        keep_from_children(self._memory)

    def _window(self, descriptor: int, gpu: int | None) -> Window:
        with ExitStack() as undo:
            if gpu is None:
                address = map_host(descriptor, self.size, undo)
            else:
                address = map_cuda(descriptor, self.size, gpu, undo)
            window = Window(None, address, self.size, on_gpu=gpu is not None)
            undo_when_collected(window, undo)
        return window

    def _watch(self, when_gone: Callable[["Area"], None]) -> None:
        """The daemon hangs up when it frees the area, and this process then has to unmap it too."""
        with self._lease, suppress(OSError):
            self._lease.settimeout(None)
            self._lease.recv(1)
        self.is_gone = True
        when_gone(self)


class CudaArea(Area):
    """An area in a GPU's memory. Its copies are on the calling thread's current stream."""

    def __init__(
        self, offer: Mapping[str, Any], when_gone: Callable[[Area], None], device: Any
    ) -> None:
        self._device = device
        self._torch = sys.modules["torch"]
        self._views: dict[tuple[int, Spec], Array] = {}
        super().__init__(offer, when_gone)

    def fill(self, tensors: Sequence[HostTensor]) -> int:
        self.seek(0)
        try:
            for tensor in tensors:
                if isinstance(tensor, CudaTensor):
                    self._view(tensor.spec).copy_(tensor.source)
                else:
                    data = np.require(tensor.data, requirements="W")  # or torch would warn
                    self._bytes[self._span(data.size)].copy_(self._torch.from_numpy(data))
        finally:
            self.settle()  # also after a failure, which has the area unmapped
        return self._next

    def readinto(self, into: memoryview) -> int:
        self._torch.from_numpy(np.asarray(into)).copy_(self._bytes[self._span(len(into))])
        return len(into)

    def deliver(self, sink: Sink, spec: Spec) -> Array:
        if sink.cuda_device is None:
            return super().deliver(sink, spec)
        return sink.copy_of(self._view(spec))

    def settle(self) -> None:
        self._torch.cuda.current_stream(self._device.index).synchronize()

    def _view(self, spec: Spec) -> Array:
        """Calls in a loop need the same views, and making one takes as long as queuing a copy."""
        span = self._span(spec.nbytes)
        if (view := self._views.get((span.start, spec))) is None:
            if len(self._views) >= _KEPT_VIEWS:
                self._views.clear()
            with self._torch.inference_mode(False):  # or only that mode could ever write to it
                view = self._bytes[span].view(torch_dtype(spec.dtype)).view(spec.shape)
            self._views[span.start, spec] = view
        return view

    def _map(self, descriptor: int) -> None:
        window = self._window(descriptor, self._device.index)
        with self._torch.inference_mode(False):  # or only that mode could ever write to it
            self._bytes = self._torch.as_tensor(window, device=self._device)
