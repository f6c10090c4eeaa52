"""What the daemon says about a buffer, and how a request names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ._http import Request, Transport, escape, target
from ._tensors import Spec


@dataclass(frozen=True)
class Buffer:
    """Names a tensor in the daemon, with the dtype and shape it had when the handle was made.

    It stands for that tensor wherever one is an input. Dropping the handle deletes nothing.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return Spec(self.dtype, self.shape).nbytes


@dataclass(frozen=True)
class BufferView(Buffer):
    """A tensor that lies within a buffer's bytes. Only a step takes one, as a gradient."""

    offset: int


@dataclass(frozen=True)
class MapInfo(Buffer):
    """Where a mappable buffer lies, and a ticket that is good for one descriptor of its slab."""

    kind: str
    socket: str
    ticket: str = field(repr=False)
    slab: str
    slab_bytes: int
    offset: int
    device_uuid: str


def buffer_from(info: Mapping[str, Any], name_key: str = "name") -> Buffer:
    return Buffer(info[name_key], info["dtype"], tuple(info["shape"]))


def map_info_from(info: Mapping[str, Any]) -> MapInfo:
    values = {**info, "shape": tuple(info["shape"])}
    return MapInfo(**{entry.name: values[entry.name] for entry in fields(MapInfo)})


def reference_to(buffer: Buffer) -> dict[str, Any]:
    """What stands for it in JSON."""
    if not isinstance(buffer, BufferView):
        return {"buffer": buffer.name}
    spec = {"dtype": buffer.dtype, "shape": buffer.shape}
    return {"buffer": buffer.name, "offset": buffer.offset, **spec}


def name_of(buffer: str | Buffer) -> str:
    name = buffer.name if isinstance(buffer, Buffer) else buffer
    if not isinstance(name, str):
        raise TypeError(f"a buffer is named by a str or a Buffer, not by a {type(name).__name__}")
    if not name:
        raise ValueError("a buffer's name cannot be empty")
    return name


def buffer_target(buffer: str | Buffer, **query: object) -> str:
    return target(f"/v1/buffers/{escape(name_of(buffer))}", query)


def describe(transport: Transport, buffer: str | Buffer) -> Buffer:
    return buffer_from(transport.json(Request("GET", buffer_target(buffer, view="info"))))


def version_of(transport: Transport, buffer: Buffer) -> str | None:
    """Its ETag, or None if it is mappable: the daemon does not see a write through a mapping."""
    with transport.open(Request("GET", buffer_target(buffer, view="info"))) as reply:
        return None if reply.json().get("mappable") else str(reply.headers["ETag"])


def list_buffers(transport: Transport, prefix: str) -> list[Buffer]:
    reply = transport.json(Request("GET", target("/v1/buffers", {"prefix": prefix})))
    return [buffer_from(info) for info in reply["buffers"]]
