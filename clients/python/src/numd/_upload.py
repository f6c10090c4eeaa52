"""Sends tensors to the daemon.

A large one goes in pieces, into a temporary that takes its place once it is whole. So the buffer
that it replaces is untouched until then, whatever becomes of this process.
"""

import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from . import _safetensors, _stripes
from ._buffers import Buffer, buffer_from, buffer_target, describe
from ._errors import Busy, ConnectionFailed, Error, NotFound, OutOfMemory, QuotaExceeded, TooLarge
from ._http import RAW, Request, Transport, target
from ._staging import cuda_device_of
from ._tensors import HostTensor, Spec
from ._triangles import Ambiguous, Block, Triangles

_TEMPORARY_PREFIX = ".libnumd/"
TEMPORARY_SECONDS = 600
_BUNDLE_BYTES = 4 << 20
_PARTING_SECONDS = 2.0  # enough for the daemon to cancel a call

# Temporaries take more memory, names and connections than one plain request, which may still fit.
CROWDED = (QuotaExceeded, OutOfMemory, Busy, TooLarge)


def is_temporary(name: str) -> bool:
    return name.startswith(_TEMPORARY_PREFIX)


def tensors_request(
    method: str,
    target: str,
    tensors: Mapping[str, HostTensor],
    metadata: Mapping[str, str] | None = None,
) -> Request:
    header, ordered = _safetensors.lay_out(tensors, metadata)
    return Request(method, target, [header], _safetensors.MEDIA_TYPE, tensors=ordered)


class Temporaries:
    """Buffers that last for a `with` block. Those of a process that dies in it expire."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._names: list[str] = []

    def __enter__(self) -> "Temporaries":
        return self

    def __exit__(self, _: object, failure: BaseException | None, traceback: object) -> None:
        if not self._names:
            return
        if failure is None or _is_outcome(failure):
            self.discard()
            return
        # The caller has stopped waiting for work that may go on, and the deletes queue behind it.
        with suppress(RuntimeError):  # no thread can start, so they expire
            thread = threading.Thread(
                target=self._discard_patiently, name="numd-discard", daemon=True
            )
            thread.start()
            thread.join(_PARTING_SECONDS)

    def new_name(self) -> str:
        self._names.append(f"{_TEMPORARY_PREFIX}{secrets.token_hex(12)}")
        return self._names[-1]

    def forget(self, name: str) -> None:
        self._names.remove(name)

    def discard(self) -> None:
        with suppress(Error):  # they expire, and the caller's own outcome matters more
            while self._names:
                self._delete_last()

    def _discard_patiently(self) -> None:
        with suppress(Error):
            while self._names:
                try:
                    self._delete_last()
                except ConnectionFailed as failure:
                    # A request that has timed out stays in the daemon's queue, and gets its turn.
                    if not isinstance(failure.__cause__, TimeoutError):
                        raise

    def _delete_last(self) -> None:
        with suppress(NotFound):
            self._transport.json(Request("DELETE", buffer_target(self._names.pop())))

    def upload(
        self, tensors: Mapping[str, HostTensor], triangles: Mapping[str, Triangles] | None = None
    ) -> dict[str, str]:
        """Stores each tensor as a temporary, and gives the temporaries' names by the same keys.

        Of a large one that has a key in `triangles`, that triangle is enough.
        """
        names = {key: self.new_name() for key in tensors}
        small = {}
        for key, tensor in tensors.items():
            if _stripes.worth_striping(self._transport, tensor.data.size):
                self._stripe(names[key], tensor, triangles.get(key) if triangles else None)
            else:
                small[names[key]] = tensor
        _stripes.run(self._send_bundle, _bundles(small), self._transport.connections)
        return names

    def try_upload(self, tensors: Mapping[str, HostTensor]) -> dict[str, str]:
        """As `upload`, but stores nothing if the daemon has no room."""
        try:
            return self.upload(tensors)
        except CROWDED:
            self.discard()
            return {}

    def _send_bundle(self, bundle: Mapping[str, HostTensor]) -> None:
        where = target("/v1/buffers", {"ttl": TEMPORARY_SECONDS})
        self._transport.json(tensors_request("POST", where, bundle))

    def _stripe(self, name: str, tensor: HostTensor, triangles: Triangles | None) -> None:
        transport, spec = self._transport, tensor.spec
        zeros = buffer_target(
            name, zeros=True, dtype=spec.dtype, shape=spec.shape, ttl=TEMPORARY_SECONDS
        )
        transport.json(Request("PUT", zeros, once=True))  # a late first copy would wipe the pieces
        if triangles:
            with suppress(Ambiguous):
                return self._stripe_triangles(name, triangles)

        def send(piece: slice) -> None:
            where = buffer_target(name, offset=piece.start)
            data = tensor.data[piece]
            part = HostTensor(Spec("u8", data.shape), data)
            transport.json(Request("PATCH", where, content_type=RAW, tensors=[part]))

        connections = transport.connections
        _stripes.run(send, _stripes.pieces(0, tensor.data.size, connections), connections)

    def _stripe_triangles(self, name: str, triangles: Triangles) -> None:
        transport, (dtype, shape) = self._transport, triangles.spec

        def send(block: Block) -> None:
            where = buffer_target(
                name, offset=block.span.start, triangle=triangles.triangle, dtype=dtype, shape=shape
            )
            transport.json(Request("PATCH", where, [triangles.pack(block).data], RAW))

        _stripes.run(send, triangles.stripes(transport.connections), transport.connections)


def _is_outcome(failure: BaseException) -> bool:
    """Whether it is neither an interrupt nor a lost reply, after which work may still run."""
    return isinstance(failure, Exception) and not isinstance(failure, ConnectionFailed)


def _bundles(tensors: Mapping[str, HostTensor]) -> Iterator[dict[str, HostTensor]]:
    bundle, size = {}, 0
    for name, tensor in tensors.items():
        bundle[name] = tensor
        size += tensor.data.size
        if size >= _BUNDLE_BYTES:
            yield bundle
            bundle, size = {}, 0
    if bundle:
        yield bundle


def copy(transport: Transport, name: str, source: str, options: Mapping[str, Any]) -> Buffer:
    where = buffer_target(name, **options)
    once = bool(options.get("move"))  # a repeat would report that the source is missing
    return buffer_from(transport.json(Request.of_json("PUT", where, {"buffer": source}, once=once)))


def put(transport: Transport, name: str, tensor: HostTensor, options: Mapping[str, Any]) -> Buffer:
    """`options` is the query of the PUT: `dtype`, `ttl` and `mappable`."""
    on_gpu = transport.staging.fits_gpu(cuda_device_of([tensor]), [tensor], 0)
    if not on_gpu and _stripes.worth_striping(transport, tensor.nbytes):
        with suppress(NotFound):
            describe(transport, name)  # a bad name is refused before the tensor has travelled
        with suppress(*CROWDED):
            return _put_striped(transport, name, tensor, options)
    request = tensors_request("PUT", buffer_target(name, **options), {"tensor": tensor})
    return buffer_from(transport.json(request))


def _put_striped(
    transport: Transport, name: str, tensor: HostTensor, options: Mapping[str, Any]
) -> Buffer:
    with Temporaries(transport) as temporaries:
        whole = temporaries.upload({name: tensor})[name]
        if options["dtype"] not in (None, tensor.spec.dtype):
            return copy(transport, name, whole, options)
        stored = copy(transport, name, whole, {**options, "dtype": None, "move": True})
        temporaries.forget(whole)
        return stored
