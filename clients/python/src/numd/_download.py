"""Fetches buffers.

A download asks for the first bytes, which is all of a small buffer. Their reply tells the dtype,
the shape and the version; the rest then comes in ranges of that same version.
"""

from collections.abc import Callable, Mapping
from functools import partial

from . import _stripes
from ._buffers import buffer_target
from ._errors import BadReply, Busy, Changed, Error
from ._http import RAW, Request, Transport
from ._replies import Reply
from ._staging import STAGED_BYTES
from ._tensors import DTYPES, Array, HostTensor, Sink, Spec
from ._triangles import Block, Triangles

_OPENING = slice(0, 4 << 20)
_PIECE_BYTES = 10 << 20
_NEAR_OPENING = slice(0, STAGED_BYTES)  # The rest is better staged.
_STRIPED_ATTEMPTS = 3


def get(transport: Transport, name: str, sink: Sink, nbytes: int = 0) -> Array:
    """`nbytes` is the size that the buffer is expected to have, if the caller knows one."""
    nbytes, staging = nbytes or sink.nbytes, transport.staging
    if staging.fits_gpu(sink.cuda_device, (), nbytes) or staging.takes_whole(nbytes):
        return _get_staged(transport, name, sink, nbytes)
    for _ in range(_STRIPED_ATTEMPTS if transport.connections > 1 else 0):
        try:
            _fetch_striped(transport, name, sink)
        except Changed:
            continue
        except Error as error:
            if error.code not in (Busy.code, "bad_range"):
                raise
            break
        return sink.finish()
    _fetch_whole(transport, name, sink)
    return sink.finish()


def _get_staged(transport: Transport, name: str, sink: Sink, nbytes: int) -> Array:
    request = Request("GET", buffer_target(name), accept=RAW)
    request.reply_bytes, request.reply_device = nbytes, sink.cuda_device
    with transport.open(request) as reply:
        if reply.area:
            return reply.area.deliver(sink, _spec(reply))
        _receive(reply, sink.open(_spec(reply)).data)
    return sink.finish()


def get_triangles(transport: Transport, name: str, spec: Spec, triangle: str, sink: Sink) -> Array:
    """Fetches a temporary, which nothing changes, and of which that triangle tells all."""
    triangles = Triangles(HostTensor(spec, sink.open(spec)), triangle)

    def fetch(block: Block) -> None:
        with transport.open(_range_request(name, block.span, {}, triangle)) as reply:
            _expect_range(reply)
            triangles.unpack(block, partial(_receive, reply))

    _run_side_by_side(fetch, triangles.stripes(transport.connections), transport.connections)
    return sink.finish()


def get_each(transport: Transport, sinks: Mapping[str, Sink], specs: Mapping[str, Spec]) -> None:
    """Fetches many buffers of known specs side by side, the large ones in pieces.

    No piece waits to learn a version from another. So a buffer is fetched again if its pieces turn
    out not to be ranges of one version.
    """
    large = [name for name in sinks if specs[name].nbytes > _PIECE_BYTES]
    # Each of torch's calls lets go of the GIL, which is slow to get back among many threads.
    landings = {name: sink.open(specs[name]).data for name, sink in sinks.items()}
    versions: dict[str, set[str | None]] = {name: set() for name in sinks}

    def fetch(task: tuple[str, slice | None]) -> None:
        name, piece = task
        if piece is None:
            request = Request("GET", buffer_target(name), accept=RAW)
        else:
            request = _range_request(name, piece, {})
        landing = landings[name][piece or slice(None)]
        request.reply_bytes = len(landing)
        with transport.open(request) as reply:
            fits = reply.status == (206 if piece else 200) and _spec(reply) == specs[name]
            versions[name].add(reply.headers["ETag"] if fits else None)
            if fits:
                _receive(reply, landing)

    tasks: list[tuple[str, slice | None]] = [
        (name, slice(at, at + _PIECE_BYTES))
        for name in large
        for at in range(0, specs[name].nbytes, _PIECE_BYTES)
    ]
    # The smallest come last, so that the connections finish together.
    small = sorted(sinks.keys() - large, key=lambda name: -specs[name].nbytes)
    _run_side_by_side(fetch, tasks + [(name, None) for name in small], transport.connections)
    for name, sink in sinks.items():
        if len(versions[name]) > 1 or None in versions[name]:
            get(transport, name, sink, specs[name].nbytes)
        else:
            sink.finish()


def _run_side_by_side(
    fetch: Callable[[_stripes.Task], None], tasks: list[_stripes.Task], connections: int
) -> None:
    try:
        _stripes.run(fetch, tasks, connections)
    except Busy:
        _stripes.run(fetch, tasks, 1)


def _fetch_whole(transport: Transport, name: str, sink: Sink) -> None:
    """Always sees one version, and can fetch an empty tensor, which has no range."""
    with transport.open(Request("GET", buffer_target(name), accept=RAW)) as reply:
        _receive(reply, sink.open(_spec(reply)).data)


def _fetch_striped(transport: Transport, name: str, sink: Sink) -> None:
    first = _NEAR_OPENING if transport.staging.is_known_near else _OPENING
    with transport.open(_range_request(name, first, {})) as reply:
        data = sink.open(_spec(reply)).data
        opening = data[first] if reply.status == 206 else data
        _receive(reply, opening)
        version = reply.headers["ETag"]
    if len(opening) == len(data):
        return
    if not version:
        raise BadReply("the server sent a range without an ETag")

    def fetch(piece: slice) -> None:
        request = _range_request(name, piece, {"If-Match": version})
        request.reply_bytes = piece.stop - piece.start
        with transport.open(request) as reply:
            _expect_range(reply)
            _receive(reply, data[piece])

    if transport.staging.takes_whole(len(data) - len(opening)):
        return fetch(slice(len(opening), len(data)))
    connections = transport.connections
    _stripes.run(fetch, _stripes.pieces(len(opening), len(data), connections), connections)


def _range_request(
    name: str, piece: slice, headers: Mapping[str, str], triangle: str | None = None
) -> Request:
    span = f"bytes={piece.start}-{piece.stop - 1}"
    where = buffer_target(name, triangle=triangle)
    return Request("GET", where, accept=RAW, headers={**headers, "Range": span})


def _expect_range(reply: Reply) -> None:
    if reply.status != 206:
        raise BadReply("the server ignored a Range")


def _spec(reply: Reply) -> Spec:
    dtype, shape = reply.headers["X-Numd-Dtype"], reply.headers["X-Numd-Shape"]
    extents = shape.split(",") if shape else []
    if dtype not in DTYPES or not all(extent.isdecimal() for extent in extents):
        raise BadReply(f"the reply is not a tensor that this client knows: {dtype} [{shape}]")
    return Spec(dtype, tuple(map(int, extents)))


def _receive(reply: Reply, into: memoryview) -> int:
    reply.readinto(into)
    if reply.read(1):
        raise BadReply("the server sent more bytes than were asked for")
    return len(into)
