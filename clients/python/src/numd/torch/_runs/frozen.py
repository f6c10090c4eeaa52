"""Finds the weights that a checkpoint can leave out, because the script makes them itself.

A weight is frozen if it needs no gradient and has not changed since the Run was made. An EMA copy
needs none either, and is written through .data, which no version counter sees. So the contents are
compared, by fingerprints that are worked out on the tensors' own devices.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from .tree import bytes_of

_FEW_WORDS = 4096
# These odd numbers are arbitrary, and stored fingerprints depend on them.
_SPREAD, *_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F


class Frozen:
    """`known` has the fingerprint of each weight that has been frozen at every look so far."""

    def __init__(self, candidates: Mapping[str, Tensor]) -> None:
        self.known = fingerprints(candidates)

    def update(self, candidates: Mapping[str, Tensor]) -> None:
        """Forgets the weights that have changed, or are no longer among the candidates."""
        now = fingerprints({key: candidates[key] for key in self.known if key in candidates})
        self.known = {key: value for key, value in now.items() if value == self.known[key]}


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """64 bits for each tensor, which are the same on any device. Each device is waited for once."""
    by_device: dict[torch.device, dict[str, list[Tensor]]] = defaultdict(dict)
    for key, tensor in tensors.items():
        by_device[tensor.device][key] = _summary(tensor)
    found: dict[str, str] = {}
    for summaries in by_device.values():
        found |= dict(zip(summaries, _hashes(list(summaries.values())), strict=True))
    return found


def _summary(tensor: Tensor) -> list[Tensor]:
    """The sums of the rows and of the columns of a square of its 64-bit words, and the words that
    are left over. The side is odd, so that flipping the top bit of every word changes the sums."""
    raw = bytes_of(tensor)
    if raw.numel() % 8 or raw.storage_offset() % 8 or raw.data_ptr() % 8 or not raw.numel():
        raw = torch.cat([raw, raw.new_zeros(-raw.numel() % 8 if raw.numel() else 8)])
    words = raw.view(torch.int64)
    if words.numel() <= _FEW_WORDS:
        return [words]
    side = (math.isqrt(words.numel()) - 1) | 1
    square = words[: side * side].view(side, side)
    return [square.sum(0), square.sum(1), words[side * side :]]


def _hashes(summaries: list[list[Tensor]]) -> list[str]:
    """Each word is mixed with its position in its summary, and the results are added up."""
    words = torch.cat([piece for pieces in summaries for piece in pieces])
    lengths = [sum(piece.numel() for piece in pieces) for pieces in summaries]
    positions = torch.arange(1, max(lengths) + 1, device=words.device) * _SPREAD
    words += torch.cat([positions[:length] for length in lengths])
    for mixer in _MIXERS:
        words ^= words >> 31
        words *= mixer
    words ^= words >> 31
    ends = torch.tensor(lengths, device="cpu").cumsum(0) - 1
    totals = [0, *words.cumsum(0)[ends].tolist()]
    return [f"{(totals[i + 1] - totals[i]) % 2**64:016x}" for i in range(len(lengths))]
