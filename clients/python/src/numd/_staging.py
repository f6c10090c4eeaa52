"""Decides whether a request's tensors go through a staging area, and keeps areas between requests.

A daemon is near if this process can map its memory. The first large request finds that out.
"""

import os
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ._areas import Area, CudaArea, aligned
from ._errors import Error, Restarted, is_absence
from ._tensors import CudaTensor, HostTensor

STAGED_BYTES = 256 << 10  # A socket carries less in about the time that an area's upkeep takes.
CUDA_BYTES = 64 << 10  # The daemon's host computes smaller calls, so they are better sent.
WHOLE_BYTES = 64 << 20  # More goes in stripes, whose copies overlap and whose areas stay small.
_LARGEST_HOST_AREA = 256 << 20
_SMALLEST_AREA = 4 << 20
_PAUSE_SECONDS = 30.0  # before a daemon that was not near is tried again
_REMEMBERED_REPLIES = 256
_SMALL_SHARE = 16

Ask: TypeAlias = Callable[[str, int], Mapping[str, Any]]
"""Asks the daemon for an area in that memory and of that size, and gives its offer."""


class _Terms(NamedTuple):
    """What a daemon that is near has said: its GPU, and the most that areas may hold together."""

    device_uuid: str
    host_bytes: int
    device_bytes: int


def _close_all(idle: Mapping[Any, list[Area]]) -> None:
    for areas in list(idle.values()):
        with suppress(IndexError):
            while True:
                areas.pop().close()


def _remove(areas: list[Area], area: Area) -> bool:
    """Of all the threads that try, this is true for one."""
    try:
        areas.remove(area)
    except ValueError:
        return False
    return True


def _roomy(nbytes: int) -> int:
    """One of four sizes to each doubling, so that growing requests need few new areas."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST_AREA)
    return max(-(-nbytes // step), 1) * step


def _extent(tensors: Iterable[HostTensor]) -> int:
    return sum([aligned(tensor.nbytes) for tensor in tensors])


def cuda_device_of(tensors: Iterable[HostTensor]) -> Any:
    """The GPU of the first tensor that is on one, or None."""
    for tensor in tensors:
        if isinstance(tensor, CudaTensor):
            return tensor.source.device
    return None


class Staging:
    """One client's areas, for any number of threads.

    It has no lock that a fork could leave held: a list's append and remove are atomic.
    """

    def __init__(self, ask: Ask, enabled: bool) -> None:
        self._ask = ask
        self._enabled = enabled and sys.platform == "linux"
        self._terms: _Terms | None = None
        self._paused_until = 0.0
        self._idle: dict[Any, list[Area]] = {}  # by GPU, or under None for the host
        self._uuids: dict[Any, str] = {}
        self._reply_sizes: dict[Hashable, int] = {}
        weakref.finalize(self, _close_all, self._idle)

    @property
    def is_known_near(self) -> bool:
        return self._terms is not None

    def close(self) -> None:
        """Lets go of the idle areas, and forgets what is known about the daemon."""
        _close_all(self._idle)
        self._terms, self._paused_until = None, 0.0

    def _host_bytes(self) -> int:
        """The most that one area on the host holds, which is 0 unless the daemon is near."""
        terms = self._find_terms()
        return min(terms.host_bytes, _LARGEST_HOST_AREA) if terms else 0

    def takes_whole(self, nbytes: int) -> bool:
        """Whether so many bytes of the host's are best moved through an area, in one request."""
        return STAGED_BYTES <= nbytes <= WHOLE_BYTES and nbytes <= self._host_bytes()

    def is_near(self) -> bool:
        return self._find_terms() is not None

    def fits_gpu(self, device: Any, tensors: Iterable[HostTensor], reply_bytes: int) -> bool:
        """Whether such a request is one for an area on that GPU."""
        if device is None or (nbytes := _extent(tensors) + reply_bytes) < CUDA_BYTES:
            return False
        if not (terms := self._find_terms()) or nbytes > terms.device_bytes:
            return False
        if device not in self._uuids:
            self._uuids[device] = (
                f"GPU-{sys.modules['torch'].cuda.get_device_properties(device).uuid}"
            )
        return self._uuids[device] == terms.device_uuid

    def borrow(
        self, tensors: Sequence[HostTensor], reply_bytes: int, reply_device: Any
    ) -> tuple[Area, Callable[[], None]] | None:
        """An area for a request and a function that gives it back, unless it is better sent."""
        device = reply_device or cuda_device_of(tensors)
        extent = _extent(tensors)
        # On a GPU the results are written beside the inputs, and on the host they replace them.
        on_gpu = self.fits_gpu(device, tensors, reply_bytes)
        if on_gpu and (loan := self._take(device, extent + reply_bytes)):
            return loan
        nbytes = max(extent, reply_bytes)
        if nbytes < STAGED_BYTES or any(tensor.triangle for tensor in tensors):
            return None
        return self._take(None, nbytes) if nbytes <= self._host_bytes() else None

    def expected_reply(self, kind: Hashable, largest: int) -> int:
        """The bytes to allow for the tensors of a reply, which only the daemon knows.

        The first of its kind is taken to have one as large as `largest`, and a few small ones.
        """
        return self._reply_sizes.get(kind, largest + largest // _SMALL_SHARE)

    def note_reply(self, kind: Hashable, expected: int, results: Iterable[Any]) -> None:
        """Remembers the size of a reply's arrays and tensors for the next one of that kind."""
        nbytes = sum([aligned(result.nbytes) for result in results])
        if nbytes != expected and max(nbytes, expected) >= CUDA_BYTES:
            if len(self._reply_sizes) >= _REMEMBERED_REPLIES:
                self._reply_sizes.clear()
            self._reply_sizes[kind] = nbytes

    def _find_terms(self) -> _Terms | None:
        if self._enabled and not self._terms and time.monotonic() >= self._paused_until:
            # Mapping an area is the only sure test. It costs the daemon little until it is used.
            if loan := self._take(None, 1):
                loan[1]()
            elif not self._terms:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return self._terms

    def _take(self, device: Any, nbytes: int) -> tuple[Area, Callable[[], None]] | None:
        idle = self._idle.setdefault(device, [])
        area = self._reuse(idle, nbytes) or self._make(device, nbytes, idle)
        return (area, partial(self._keep, idle, area)) if area else None

    @staticmethod
    def _reuse(idle: list[Area], nbytes: int) -> Area | None:
        """Gives the smallest that is large enough, or else closes one to make way for a larger."""
        areas = sorted(idle, key=lambda area: area.size)
        for area in areas:
            if area.process != os.getpid():  # A forked child has no part in its parent's areas.
                _remove(idle, area)
            elif area.size >= nbytes and _remove(idle, area):
                return area
        if areas and _remove(idle, areas[0]):
            areas[0].close()
        return None

    def _make(self, device: Any, nbytes: int, idle: list[Area]) -> Area | None:
        size = _roomy(nbytes)
        if terms := self._terms:
            size = max(min(size, terms.device_bytes if device else terms.host_bytes), nbytes)
        try:
            offer = self._ask("device" if device else "host", size)
        except Error as error:
            if is_absence(error) or isinstance(error, Restarted):
                raise
            return None

        def when_gone(area: Area) -> None:
            _remove(idle, area)

        try:
            area = CudaArea(offer, when_gone, device) if device else Area(offer, when_gone)
        except OSError:
            if device:
                self._uuids[device] = "a GPU that cannot map"
            else:
                self._terms, self._paused_until = None, time.monotonic() + _PAUSE_SECONDS
            return None
        limits = offer["limits"]
        self._terms = _Terms(offer["device_uuid"], limits["host"], limits["device"])
        return area

    @staticmethod
    def _keep(idle: list[Area], area: Area) -> None:
        area.settle()
        idle.append(area)
        if area.is_gone:
            _remove(idle, area)
