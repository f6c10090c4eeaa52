"""Puts a step into the order of a CUDA stream, so that the host need not wait for it.

The daemon accepts the step ahead of time, and holds it at a gate, which is a page of shared memory.
The stream writes there when the gradients are ready, and then waits until the daemon writes that it
is done. If the daemon dies, the kernel writes instead. None of that needs this process's host.
"""

import ctypes
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch

from .._errors import ConnectionFailed, Vanished, from_reply
from .._http import Request
from .._mapping import call_cuda, map_host, redeem, register_with_cuda, undo_when_collected
from .._optimizer import Optimizer, optimizer_target

_CLOSED = 0x40000000  # FUTEX_OWNER_DIED
_SHORTEST_POLL_SECONDS = 20e-6
_POLL_SHARE = 0.05


class _Page(ctypes.Structure):
    """The daemon's nd_gate_page."""

    _fields_ = (
        ("ready", ctypes.c_uint64),
        ("done", ctypes.c_uint32),
        ("thread", ctypes.c_uint32),
        ("status", ctypes.c_uint32),
        ("text", ctypes.c_char * 4076),
    )


class _StreamWords:
    """Has a device's current stream write a page's 64-bit words, and wait for them."""

    def __init__(self, address: int, device: torch.device, undo: ExitStack) -> None:
        self._gpu = device.index
        self._address = register_with_cuda(address, ctypes.sizeof(_Page), device.index, undo)
        self._event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        undo.callback(torch.cuda.synchronize, device)

    def write(self, offset: int, value: int) -> None:
        self._stream = torch.cuda.current_stream(self._gpu)
        self._event.record(self._stream)  # which raises torch's own error after a fault
        self._queue("cuStreamWriteValue64_v2", offset, value)

    def await_at_least(self, offset: int, value: int) -> None:
        """It is the stream of the last write that waits."""
        self._queue("cuStreamWaitValue64_v2", offset, value)

    def finish_writes(self) -> None:
        """The host waits for the work before the last one. If that has faulted, this raises."""
        self._event.synchronize()

    def _queue(self, function: str, offset: int, value: int) -> None:
        with torch.cuda.device(self._gpu):
            call_cuda(function, self._stream.cuda_stream, self._address + offset, value, 0)


STREAM_WORDS = {"cuda": _StreamWords}
"""For each kind of device that can work ahead of its host."""


class Gate:
    """Holds one step at a time. A gate that cannot be mapped is an OSError."""

    def __init__(self, remote: Optimizer, device: torch.device) -> None:
        self._transport = remote._transport
        self._number = 0
        opened = self._transport.json(Request("PUT", optimizer_target(remote.name, "/gate")))
        descriptor, lease = redeem(opened["socket"], opened["ticket"])
        with ExitStack() as undo:
            with ExitStack() as briefly:
                briefly.callback(os.close, descriptor)
                if lease:
                    briefly.enter_context(closing(lease))
                address = map_host(descriptor, ctypes.sizeof(_Page), undo)
            self._page = _Page.from_address(address)
            self._thread: int = self._page.thread
            self._words = STREAM_WORDS[device.type](address, device, undo)
            # A driver that lacks these says so now, while the step can still wait instead.
            self._words.write(_Page.ready.offset, 0)
            self._words.await_at_least(_Page.done.offset, 0)
            undo_when_collected(self, undo)

    @property
    def closed(self) -> bool:
        return bool(self._page.thread == _CLOSED)

    def queue(
        self, remote: Optimizer, body: Mapping[str, Any], prepare: Callable[[], None]
    ) -> None:
        """The step follows what is on the current stream once `prepare` has run, and comes before
        whatever is put there next. If this raises, it may have been accepted all the same."""
        self._number += 1
        is_ready = False

        def make_ready() -> None:
            nonlocal is_ready
            if not is_ready:
                prepare()
                self._words.write(_Page.ready.offset, self._number)
                is_ready = True

        where = optimizer_target(remote.name, "/step", {"gate": self._number})
        request = Request.of_json("POST", where, body)
        request.headers = {"If-Match": f'"{remote.id}"'}
        request.meanwhile = make_ready
        try:
            self._transport.json(request)
        finally:
            if not is_ready:  # The daemon would wait for ever.
                self.abandon()
        self._words.await_at_least(_Page.done.offset, self._thread << 32 | self._number)

    def wait(self) -> None:
        """Until the last step has ended. The client's timeout counts only the daemon's part."""
        if self._has_ended():
            return
        self._words.finish_writes()
        began, timeout = time.monotonic(), self._transport.timeout or math.inf
        while not self._has_ended():
            if (waited := time.monotonic() - began) > timeout:
                raise ConnectionFailed(
                    f"numd at {self._transport.url} has not finished the last step within the "
                    f"client's timeout of {timeout:g} s; the GPU still waits for that step, so "
                    "nothing is lost, and this call can be repeated"
                )
            time.sleep(max(_SHORTEST_POLL_SECONDS, _POLL_SHARE * waited))

    def reply(self) -> Any:
        """After `wait`, gives the JSON of the last step's reply, or raises its error."""
        page = self._page
        if page.done != self._number:
            raise Vanished(
                f"numd at {self._transport.url} has died or dropped this trainer in mid-step, so "
                "the weights may hold all, some or none of that step; run the script again"
            )
        if page.status >= 300:
            raise from_reply(page.status, page.text)
        return json.loads(page.text)

    def abandon(self) -> None:
        """Closes the gate, which drops a step that has not begun and lets the stream go on."""
        self._page.thread = _CLOSED

    def _has_ended(self) -> bool:
        return self._page.done == self._number or self.closed
