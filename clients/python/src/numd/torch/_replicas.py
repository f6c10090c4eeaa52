"""Copies of the weights in host memory, and how they are compared with the parameters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import compress

import torch
from torch import Tensor

from ._buckets import bits_of, cut
from ._members import Member

_COMPARED_BYTES = 16 << 20  # of a replica, that lie on the card at one time
_ALIGNMENT = 64


@torch.inference_mode(False)  # Replicas are written to in any mode.
def blank_replicas(members: Sequence[Member]) -> dict[Member, Tensor]:
    """Those of parameters on a card are pinned, so that they cross the bus at its full speed.

    torch rounds each pinned allocation up to a power of two. So blocks of such sizes are filled
    with replicas, the largest first.
    """
    replicas = {
        member: torch.empty(member.shape, dtype=member.dtype, device="cpu")
        for member in members
        if not member.tensor.is_cuda
    }
    sizes = {m: m.tensor.nbytes for m in members if m not in replicas}
    return replicas | _packed(sizes, pinned=True)


def _packed(sizes: Mapping[Member, int], *, pinned: bool) -> dict[Member, Tensor]:
    padded = {member: size + -size % _ALIGNMENT for member, size in sizes.items()}
    remaining, replicas = sum(padded.values()), {}
    spare: list[Tensor] = []
    for member, size in sorted(padded.items(), key=lambda item: -item[1]):
        index = next((i for i, room in enumerate(spare) if len(room) >= size), len(spare))
        if index == len(spare):
            bits = max((size - 1).bit_length(), remaining.bit_length() - 1)
            spare.append(torch.empty(1 << bits, dtype=torch.uint8, device="cpu", pin_memory=pinned))
        replicas[member] = spare[index][: sizes[member]].view(member.dtype).view(member.shape)
        spare[index] = spare[index][size:]
        remaining -= size
    return replicas


class Comparison:
    """Finds the parameters that differ from their replicas in any bit, on their own devices.

    A replica goes to the card a piece at a time, on a stream of its own, while the caller does
    something else. That takes next to no memory there, and unlike a checksum it cannot miss.
    """

    def __init__(self, replicas: Mapping[Member, Tensor]) -> None:
        by_device: dict[torch.device, list[Member]] = defaultdict(list)
        for member in replicas:
            member.check_unchanged()
            by_device[member.tensor.device].append(member)
        self._pending: list[tuple[list[Member], Tensor, torch.cuda.Stream | None]] = []
        for device, members in by_device.items():
            stream = _stream_after_current(device) if device.type == "cuda" else None
            with torch.cuda.stream(stream) if stream else nullcontext():
                flags = [(m, flag) for m in members for flag in _differs(m.tensor, replicas[m])]
                stacked = torch.stack([flag for _, flag in flags])
            self._pending.append(([member for member, _ in flags], stacked, stream))

    def written(self) -> list[Member]:
        """Waits for the outcome."""
        found: list[Member] = []
        for members, flags, stream in self._pending:
            if stream:
                stream.synchronize()
            found += compress(members, flags.tolist())
        return list(dict.fromkeys(found))


def _differs(param: Tensor, replica: Tensor) -> list[Tensor]:
    """A flag for each piece."""
    ours, theirs = (cut(bits_of(each), _COMPARED_BYTES) for each in (param, replica))
    return [
        piece.ne(known.to(piece.device, non_blocking=piece.is_cuda)).any()
        for piece, known in zip(ours, theirs, strict=True)
    ]


def _stream_after_current(device: torch.device) -> torch.cuda.Stream:
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, because torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
