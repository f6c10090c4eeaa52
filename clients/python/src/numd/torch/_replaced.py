"""Remembers the weights that `resume=True` put into a model, to tell if they are still there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._members import Member


class ReplacedWeights:
    """Compares values, since no version counter records a write through `.data`, and DDP's
    constructor advances the counters without changing a weight."""

    def __init__(self) -> None:
        self._batches: list[tuple[Sequence[Member], list[int]]] = []

    def note(self, members: Sequence[Member]) -> None:
        if members:
            self._batches.append((members, _checksums(members)))

    def forget(self) -> None:
        self._batches = []

    def remain(self) -> bool:
        """Whether the constructor, or one `add_param_group`, gave weights of which none changed."""
        return any(_checksums(members) == sums for members, sums in self._batches)


def _checksums(members: Sequence[Member]) -> list[int]:
    sums = [_bits(member.tensor.detach()).sum(dtype=torch.int32) for member in members]
    return [int(each) for each in sums]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16)
