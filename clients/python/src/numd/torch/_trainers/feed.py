"""Lets a rerun replay the batches that a framework has fetched in an epoch."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._runs.generators import generators_in, global_states, set_global_states, set_state, state_of

T = TypeVar("T")

_SAMPLED_TENSORS = 4
_SAMPLED_ELEMENTS = 256


class Feed:
    """Notes the generators' states as an epoch's batches are fetched, and sets them in a replay.

    Loaders draw from the global generators between the model's own draws, so a replay cannot come
    by those states itself. It needs them where a draw outlasts its batch: at `iter`, which seeds
    the workers; at a loader's first fetch, which shuffles; and at the last two fetches, since
    accelerate loads each batch during the fetch before its own.
    """

    def __init__(self) -> None:
        self.count = 0  # of this epoch's fetches
        self._start: dict[str, Any] = {}
        self._states: dict[int, Any] = {}  # before the fetches of these numbers
        self._periods: Sequence[int] = ()
        self._sample: list[Tensor] = []
        self._replayed: Mapping[str, Any] | None = None

    def begin(self, loaders: Sequence[Any], periods: Sequence[int] = ()) -> None:
        """Comes just before `iter`. `periods` are the lengths of loaders that start over."""
        if self._replayed:
            set_global_states(self._replayed["start"]["global"])
            set_own_states(loaders, self._replayed["start"]["own"])
        self._start = {"global": global_states(), "own": own_states(loaders)}
        self.count, self._states, self._periods, self._sample = 0, {}, periods, []

    def fetch(self, next_batch: Callable[[], T]) -> T:
        number = self.count
        if self._replayed and number in self._replayed["states"]:
            set_global_states(self._replayed["states"][number])
        before = global_states()
        batch = next_batch()
        kept = {0, number - 1, *(number - number % period for period in self._periods)}
        self._states = {n: s for n, s in self._states.items() if n in kept} | {number: before}
        self._sample = [_sample_of(tensor) for tensor in islice(_tensors(batch), _SAMPLED_TENSORS)]
        self.count += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "start": self._start,
            "states": self._states,
            "digest": self._digest(),
        }

    def start_replay(self, saved: Mapping[str, Any]) -> None:
        """The caller then begins the epoch anew, and fetches until it reaches saved["count"]."""
        self._replayed = saved

    def end_replay(self) -> bool:
        """Whether the replay ended on the batch that the checkpoint's trainer had fetched last."""
        saved, self._replayed = self._replayed, None
        return saved is None or (saved["count"], saved["digest"]) == (self.count, self._digest())

    @contextmanager
    def repeating_last(self, saved: Mapping[str, Any]) -> Iterator[None]:
        """For loaders that restore their own place. A fetch in here repeats the last one saved."""
        latest = saved["states"].get(saved["count"] - 1)
        start = {"global": saved["start"]["global"], "own": {}}
        self._replayed = {"start": start, "states": {0: latest} if latest else {}}
        try:
            yield
        finally:
            self._replayed = None

    def _digest(self) -> str:
        values = [tensor.tolist() for tensor in self._sample]
        return hashlib.sha256(repr(values).encode()).hexdigest()


def length_of(loader: Sized) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def own_states(loaders: Sequence[Any]) -> dict[str, Any]:
    """The states of the generators that loaders, their samplers and their data sets keep."""
    return {path: state_of(generator) for path, generator in _own_generators(loaders)}


def set_own_states(loaders: Sequence[Any], states: Mapping[str, Any]) -> None:
    for path, generator in _own_generators(loaders):
        if path in states:
            set_state(generator, states[path])


def _own_generators(loaders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for i, loader in enumerate(loaders):
        for path, generator in generators_in(loader).items():
            yield f"{i}{path}", generator


def _tensors(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        if batch.layout is torch.strided and not batch.is_nested:
            yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(item)


def _sample_of(tensor: Tensor) -> Tensor:
    """A copy, since the training step may change its batch in place."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLED_ELEMENTS + 1].clone()
