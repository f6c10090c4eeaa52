"""Reads and writes safetensors, as a stream and without copying the tensors."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from ._tensors import DTYPES, Array, HostTensor, Sink, Spec, to_host
from ._triangles import Triangles, packed_bytes

MEDIA_TYPE = "application/x-safetensors"
_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000
# Calls in a loop get the same header each time, and parsing it is a good part of a small call.
_LONGEST_CACHED_HEADER = 1024
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Stream(Protocol):
    """Gives as much as is asked for, unless it ends first."""

    def read(self, size: int, /) -> bytes: ...

    def readinto(self, into: memoryview, /) -> int: ...


class Entry(NamedTuple):
    """What a header says of a tensor. Only the daemon's replies have a `triangle`."""

    spec: Spec
    triangle: str | None
    nbytes: int


def encode(
    tensors: Mapping[str, HostTensor], metadata: Mapping[str, str] | None = None
) -> list[memoryview]:
    """The file in parts, which share the tensors' memory."""
    header, ordered = lay_out(tensors, metadata)
    return [header, *(tensor.data.data for tensor in ordered)]


def lay_out(
    tensors: Mapping[str, HostTensor], metadata: Mapping[str, str] | None = None
) -> tuple[memoryview, list[HostTensor]]:
    """The file up to its data, and the tensors in the order in which they follow."""
    if _METADATA in tensors:
        raise ValueError(f"{_METADATA} cannot name a tensor")
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    ordered, end = [], 0
    # Wide types go first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -DTYPES[item[1].spec.dtype][1]):
        begin, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": tensor.spec.dtype.upper(),
            "shape": tensor.spec.shape,
            "data_offsets": (begin, end),
        }
        if tensor.triangle:
            header[name]["triangle"] = tensor.triangle
        ordered.append(tensor)
    text = _to_json(header).encode()
    text += b" " * (-len(text) % 8)
    return memoryview(len(text).to_bytes(8, "little") + text), ordered


def read_header(stream: Stream) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the order of their data, which comes next in the stream, and the metadata."""
    try:
        length = int.from_bytes(stream.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError(f"its header would have {length} bytes")
        parse = _parse_cached if length <= _LONGEST_CACHED_HEADER else _parse_header
        entries, metadata = parse(stream.read(length))
    except (ValueError, LookupError, TypeError, AttributeError) as cause:
        raise ValueError(f"not a safetensors file of dtypes that numd has: {cause}") from cause
    return entries.copy(), metadata.copy()


def _parse_header(text: bytes) -> tuple[dict[str, Entry], dict[str, str]]:
    header = json.loads(text)
    metadata = dict(header.pop(_METADATA, None) or {})
    entries, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        spec, triangle = Spec(entry["dtype"].lower(), tuple(entry["shape"])), entry.get("triangle")
        nbytes = packed_bytes(spec, triangle) if triangle else spec.nbytes
        if entry["data_offsets"] != [end, end + nbytes]:
            raise ValueError(f"the offsets of {name!r} do not fit its shape and its neighbours")
        entries[name] = Entry(spec, triangle, nbytes)
        end += nbytes
    return entries, metadata


_parse_cached = lru_cache(maxsize=256)(_parse_header)


def read(
    stream: Stream, sink_for: Callable[[str], Sink], required: Iterable[str] = ()
) -> tuple[dict[str, Array], dict[str, str]]:
    """Each tensor as its sink gives it, and the metadata. If one does not fit, none is written."""
    entries, metadata = read_header(stream)
    if missing := [name for name in required if name not in entries]:
        raise ValueError(f"there is a destination for {missing[0]!r}, but no such tensor")
    if not entries:
        return {}, metadata
    sinks = {name: sink_for(name) for name in entries}
    for name, entry in entries.items():
        sinks[name].check(entry.spec)
    if area := getattr(stream, "area", None):  # which only a reply can have
        return {name: area.deliver(sinks[name], e.spec) for name, e in entries.items()}, metadata
    tensors = {}
    for name, (spec, triangle, nbytes) in entries.items():
        sink = sinks.pop(name)
        if triangle:
            triangles = Triangles(HostTensor(spec, sink.open(spec)), triangle)
            count = sum(triangles.unpack(block, stream.readinto) for block in triangles.blocks())
        else:
            count = stream.readinto(sink.open(spec).data)
        if count != nbytes:
            raise ValueError(f"the safetensors file ends inside {name!r}")
        tensors[name] = sink.finish()
    return tensors, metadata


def dumps(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    return b"".join(encode({name: to_host(value) for name, value in tensors.items()}, metadata))


def loads(data: bytes, *, device: Any = None) -> tuple[dict[str, Array], dict[str, str]]:
    """NumPy arrays, or torch tensors on `device`; and the metadata."""
    return read(io.BytesIO(data), lambda name: Sink(repr(name), device=device))
