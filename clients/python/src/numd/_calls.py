"""Calls an op.

A small call is one request: arguments in the query, tensors as safetensors both ways. Large inputs
go ahead of it as temporaries, and a large output stays behind as one, so that they can be striped.
A large batch goes in slices instead, and of large matrices only the needed triangle travels.
On the daemon's host, a staging area carries all but the largest calls whole.

These routes need different amounts of the daemon's memory, and how much the parallel ones need at
once is a matter of chance. So a call that finds no room tries the leaner ones before it fails.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from . import _download, _safetensors, _slices, _stripes, _triangles
from ._buffers import Buffer, buffer_from, name_of
from ._errors import BadReply, Error, is_absence
from ._http import JSON, Request, Transport, escape, target
from ._inputs import check_labels
from ._stripes import worth_striping
from ._tensors import (
    Array,
    HostTensor,
    Sink,
    Spec,
    cuda_device,
    is_dtype,
    is_torch,
    needs_gradient,
    to_outgoing,
)
from ._upload import CROWDED, TEMPORARY_SECONDS, Temporaries, is_temporary, tensors_request

_SLICED_NEAR = 64 << 20
_NO_TENSORS = (memoryview(b"{}"),)


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[str, ...] = ()
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The JSON type of each."""
    outputs: tuple[str, ...] = ()
    path: str | None = field(default=None, kw_only=True)
    """Of an op that belongs to a resource, and so is not under /v1/ops."""
    structures: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Whether an input's matrices are "symmetric" or "triangular", if they are either."""
    max_sliced_order: int = field(default=0, kw_only=True)
    """Up to this order, a matrix gives the same bits in any batch."""

    def takes_as_tensor(self, key: str, value: object) -> bool:
        """An array under an unknown key is one too: in the query it would hide the real fault."""
        if value is None or key in self.arguments or is_dtype(value):
            return False
        return key in self.inputs or isinstance(value, list) or getattr(value, "ndim", 0) > 0

    def host_input(self, key: str, value: Array) -> HostTensor:
        """Packed codes are read as their bytes, which widening would change."""
        return to_outgoing(value, widen=key != "q")

    def stores(self, store: str | Buffer | Mapping[str, str] | None) -> Mapping[str, str | Buffer]:
        """The buffer for each output that is to be kept. A plain name is for the first output."""
        if isinstance(store, (str, Buffer)):
            return dict.fromkeys(self.outputs[:1], store)
        return store or {}


def list_ops(transport: Transport) -> dict[str, Op]:
    def op_from(row: Mapping[str, Any]) -> Op:
        inputs, outputs = (tuple(port["name"] for port in row[k]) for k in ("inputs", "outputs"))
        return Op(
            row["name"],
            inputs,
            {argument["name"]: argument["type"] for argument in row["arguments"]},
            outputs,
            structures={p["name"]: p["matrices"] for p in row["inputs"] if p.get("matrices")},
            max_sliced_order=row.get("max_sliced_order", 0),
        )

    return {row["name"]: op_from(row) for row in transport.json(Request("GET", "/v1/ops"))["ops"]}


def vet(op: str, given: Mapping[str, Any], store: object) -> bool:
    """Checks what concerns a call as a whole, and says whether autograd has to follow it."""
    check_labels(given.values())
    followed = [key for key, value in given.items() if needs_gradient(value)]
    if followed and store:
        raise RuntimeError(
            f"{followed[0]} requires a gradient, and none passes through a stored result; call "
            f"{op} without store or, if no gradient is needed, use detach() or torch.no_grad()"
        )
    return bool(followed)


@dataclass(frozen=True)
class _HeldTriangles(Buffer):
    """An output in a temporary, of which only this triangle needs to be fetched."""

    triangle: str


@lru_cache(maxsize=256)
def _stored_outputs(described: str) -> Mapping[str, Buffer]:
    def buffer(info: Mapping[str, Any]) -> Buffer:
        if "triangle" not in info:
            return buffer_from(info, "buffer")
        return _HeldTriangles(info["buffer"], info["dtype"], tuple(info["shape"]), info["triangle"])

    return {key: buffer(info) for key, info in json.loads(described).items()}


def _fetch(transport: Transport, held: Buffer, sink: Sink) -> Array:
    if not isinstance(held, _HeldTriangles):
        return _download.get(transport, held.name, sink, held.nbytes)
    spec = Spec(held.dtype, held.shape)
    return _download.get_triangles(transport, held.name, spec, held.triangle, sink)


class Call:
    """One use of an op. `given` holds its inputs and its arguments, which the op tells apart."""

    def __init__(self, op: Op, given: Mapping[str, Any], store: Mapping[str, str | Buffer]) -> None:
        self._op = op
        self._stores = bool(store)
        self._query: dict[str, object] = {f"store.{k}": name_of(v) for k, v in store.items()}
        self._tensors: dict[str, HostTensor] = {}
        self._device = None
        largest_sent = largest_resident = -1
        sent = 0
        for key, value in given.items():
            if value is None:
                continue
            if isinstance(value, Buffer):
                self._query[key] = f"@{value.name}"
                largest_resident = max(largest_resident, value.nbytes)
            elif op.takes_as_tensor(key, value):
                tensor = self._tensors[key] = op.host_input(key, value)
                largest_sent, sent = max(largest_sent, tensor.nbytes), sent + tensor.nbytes
                if self._device is None and is_torch(value):
                    self._device = value.device
            else:
                self._query[key] = value
        # Only the daemon knows an output's size, so this goes by the inputs. Those that are sent
        # count first: beside a resident factor, the output is as large as b.
        self._largest = largest_sent if self._tensors else largest_resident
        self._has_resident = largest_resident >= 0
        self._sent = sent
        self._kind = op.name, sent, largest_resident, self._stores
        self._reply_bytes = 0
        self._packs = False

    def run(self, transport: Transport) -> dict[str, Any]:
        staging = transport.staging
        expected = staging.expected_reply(self._kind, 0 if self._stores else max(self._largest, 0))
        self._reply_bytes = expected
        if max(self._sent, expected) < _triangles.PACKED_BYTES:
            outputs = self._exchange(transport, self._query, self._tensors, self._sink, expected)
        else:
            outputs = self._run_large(transport)
        staging.note_reply(
            self._kind, expected, [x for x in outputs.values() if not isinstance(x, Buffer)]
        )
        return {key: outputs[key] for key in self._op.outputs if key in outputs} | outputs

    def _run_large(self, transport: Transport) -> dict[str, Any]:
        staging = transport.staging
        self._packs = not staging.is_near()
        with suppress(*CROWDED):
            if staging.fits_gpu(
                cuda_device(self._device), self._tensors.values(), self._reply_bytes
            ):
                return self._send(transport)
            if self._sent < _SLICED_NEAR and staging.takes_whole(self._sent):
                return self._run_whole(transport)
        return self._try_slicing(transport) or self._run_whole(transport)

    def _try_slicing(self, transport: Transport) -> dict[str, Any] | None:
        """Gives None if a slice is refused, since only a whole call can say what is at fault."""
        if self._stores or self._has_resident or transport.connections == 1 or not self._op.inputs:
            return None
        batch = _slices.batch_of(self._tensors, self._op.inputs[0], self._op.max_sliced_order)
        if not (batch and (parts := batch.slices(transport.connections))):
            return None

        def run(part: range) -> None:
            query, inputs = self._packed(self._query, batch.inputs(part))
            sinks, reply_bytes = batch.sinks(part, self._sink), self._reply_bytes // len(parts)
            self._exchange(transport, query, inputs, sinks, reply_bytes, on_host=True)

        try:
            try:
                _stripes.run(run, parts, transport.connections)
            except CROWDED:
                _stripes.run(run, parts, 1)
        except Error as error:
            if is_absence(error) or isinstance(error, BadReply):
                raise
            return None
        return batch.finish()

    def _run_whole(self, transport: Transport) -> dict[str, Any]:
        large = {k: t for k, t in self._tensors.items() if worth_striping(transport, t.data.size)}
        # The ttl of a temporary would also fall on the caller's stored outputs.
        holds = worth_striping(transport, self._reply_bytes) and not self._stores
        first = self._op.outputs[0] if holds and self._op.outputs else None
        with Temporaries(transport) as held:
            outputs = None
            if large or first:
                with suppress(*CROWDED):
                    outputs = self._run_on_temporaries(transport, large, first, held)
            if outputs is None:
                # An op may overwrite an input that comes with its request, so this needs least.
                return self._send(transport)
            if first and isinstance(outputs[first], Buffer):
                outputs[first] = _fetch(transport, outputs[first], self._sink(first))
        return outputs

    def _run_on_temporaries(
        self,
        transport: Transport,
        large: Mapping[str, HostTensor],
        output: str | None,
        held: Temporaries,
    ) -> dict[str, Any]:
        """Uploads the large inputs first, and leaves that output in `held` if there is room."""
        needed = self._needed_triangles(self._query, large)
        small = {key: tensor for key, tensor in self._tensors.items() if key not in large}
        query = dict(self._query)
        with Temporaries(transport) as inputs:
            for key, name in inputs.upload(large, needed).items():
                query[key] = f"@{name}"
                if key in needed:
                    query |= needed[key].arguments()
            query, small = self._packed(query, small)
            if output:
                holding = {f"store.{output}": held.new_name(), "ttl": TEMPORARY_SECONDS}
                with suppress(*CROWDED):
                    return self._exchange(transport, query | holding, small, self._sink, 0)
            return self._exchange(transport, query, small, self._sink, self._reply_bytes)

    def _send(self, transport: Transport) -> dict[str, Any]:
        """Makes the call as one request."""
        query, tensors = self._packed(self._query, self._tensors)
        return self._exchange(transport, query, tensors, self._sink, self._reply_bytes)

    def _needed_triangles(
        self, query: Mapping[str, object], tensors: Mapping[str, HostTensor]
    ) -> dict[str, _triangles.Triangles]:
        return {
            key: triangles
            for key, structure in self._op.structures.items()
            if self._packs
            and key in tensors
            and (triangles := _triangles.needed(tensors[key], structure, query))
        }

    def _packed(
        self, query: Mapping[str, object], tensors: Mapping[str, HostTensor]
    ) -> tuple[dict[str, object], dict[str, HostTensor]]:
        """The query and the tensors to send for these inputs."""
        query, packed = dict(query), dict(tensors)
        for key, triangles in self._needed_triangles(query, tensors).items():
            with suppress(_triangles.Ambiguous):
                packed[key] = triangles.packed()
            query |= triangles.arguments()
        return query, packed

    def _exchange(
        self,
        transport: Transport,
        query: Mapping[str, object],
        tensors: Mapping[str, HostTensor],
        sink_for: Callable[[str], Sink],
        reply_bytes: int,
        *,
        on_host: bool = False,
    ) -> dict[str, Any]:
        where = target(self._op.path or f"/v1/ops/{escape(self._op.name)}", query)
        if tensors:
            request = tensors_request("POST", where, tensors)
        else:
            request = Request("POST", where, _NO_TENSORS, JSON)
        request.accept = _safetensors.MEDIA_TYPE
        request.reply_bytes = reply_bytes
        request.reply_device = None if on_host else cuda_device(self._device)
        request.once = self._stores  # a repeat could compute from an output stored over an input
        stored_as = [str(name) for key, name in query.items() if key.startswith("store.")]
        preferences = []
        if stored_as and all(map(is_temporary, stored_as)):
            preferences.append("cancel-on-disconnect")
        if self._packs and not self._stores:
            preferences.append("triangles")
        if preferences:
            request.headers = {"Prefer": ", ".join(preferences)}
        with transport.open(request) as reply:
            outputs, metadata = _safetensors.read(reply, sink_for)
        if "numd" in metadata:
            outputs.update(_stored_outputs(metadata["numd"]))
        return outputs

    def _sink(self, output: str) -> Sink:
        return Sink(f"the output {output!r}", device=self._device, widen=True)
