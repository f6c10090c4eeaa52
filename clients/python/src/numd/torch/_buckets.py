"""Uploads a step's gradients in buckets, which the connections fill and send side by side.

While some buckets are on the wire, others are leaving the card. All of them go into one temporary,
so nothing changes in the daemon before the step that names it, and a request that arrives late
cannot touch the gradients of another step.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .. import _stripes
from .._buffers import BufferView, buffer_target
from .._http import RAW, Request, Transport
from .._tensors import spec_of, to_host
from .._upload import CROWDED, TEMPORARY_SECONDS, Temporaries

_BUCKET_BYTES = 8 << 20
_ALIGNMENT = 256  # of a view's offset
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Bucket:
    """Bytes of the temporary from `start` to `stop`: pieces of gradients, each at its offset."""

    start: int
    stop: int
    pieces: dict[int, Tensor] = field(default_factory=dict)


def bits_of(tensor: Tensor) -> Tensor:
    """A view as integers, which NumPy has in every width, and in which NaN equals itself."""
    return tensor.detach().resolve_neg().view(_INTEGERS[tensor.itemsize])


def cut(tensor: Tensor, limit: int) -> Sequence[Tensor]:
    """Views of at most `limit` bytes, in row-major order. Their shapes follow from the tensor's
    shape and dtype, whatever its layout is."""
    if tensor.nbytes <= limit:
        return [tensor]
    if rows := limit // (tensor.nbytes // len(tensor)):
        return tensor.chunk(-(-len(tensor) // rows))
    return [piece for row in tensor for piece in cut(row, limit)]


def upload(
    transport: Transport, temporaries: Temporaries, gradients: Mapping[str, Tensor]
) -> Mapping[str, Tensor | BufferView]:
    """Gives what a step takes for each gradient: its place in the daemon, or else the gradient
    itself, if they are too small to gain from buckets or the daemon has no room for those."""
    if sum(grad.nbytes for grad in gradients.values()) < _stripes.STRIPE_BYTES:
        return gradients
    name, views, end = temporaries.new_name(), {}, 0
    for key, grad in gradients.items():
        views[key] = BufferView(name, *spec_of(grad), offset=end + -end % _ALIGNMENT)
        end = views[key].offset + grad.nbytes
    buckets = list(_buckets({views[key].offset: grad for key, grad in gradients.items()}))
    zeros = buffer_target(name, zeros=True, dtype="u8", shape=[end], ttl=TEMPORARY_SECONDS)
    try:
        transport.json(Request("PUT", zeros, once=True))  # a late first copy would wipe the buckets
        for device in cards_of(gradients.values()):  # Other threads do not share this one's stream.
            torch.cuda.current_stream(device).synchronize()
        _stripes.run(partial(_send, transport, name), buckets, transport.connections)
    except CROWDED:
        temporaries.discard()
        return gradients
    return views


def _buckets(gradients: Mapping[int, Tensor]) -> Iterator[_Bucket]:
    """`gradients` are keyed by their offsets, in order."""
    bucket = _Bucket(0, 0)
    for offset, grad in gradients.items():
        for piece in cut(bits_of(grad), _BUCKET_BYTES):
            if bucket.stop - bucket.start >= _BUCKET_BYTES // 2:
                yield bucket
                bucket = _Bucket(offset, offset)
            bucket.pieces[offset] = piece
            bucket.stop = offset = offset + piece.nbytes
    yield bucket


def _send(transport: Transport, name: str, bucket: _Bucket) -> None:
    where = buffer_target(name, offset=bucket.start)
    body = [_from_card(bucket)] if cards_of(bucket.pieces.values()) else _in_place(bucket)
    transport.json(Request("PATCH", where, body, RAW))


def _from_card(bucket: _Bucket) -> memoryview:
    """The bucket in pinned memory, which torch keeps for the next one.

    NumPy makes the views, because each of torch's calls lets go of the GIL, and getting that back
    among many threads takes longer than the copy.
    """
    size = bucket.stop - bucket.start
    block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    places, end = [], 0
    for offset, piece in bucket.pieces.items():
        begin = offset - bucket.start
        block[end:begin], end = 0, begin + piece.nbytes
        places.append(block[begin:end].view(f"i{piece.itemsize}").reshape(piece.shape))
    torch._foreach_copy_(list(map(torch.from_numpy, places)), list(bucket.pieces.values()))
    return block.data


def _in_place(bucket: _Bucket) -> list[memoryview]:
    body, end = [], bucket.start
    for offset, piece in bucket.pieces.items():
        body += [memoryview(bytes(offset - end)), to_host(piece).data.data]
        end = offset + piece.nbytes
    return body


def cards_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}
