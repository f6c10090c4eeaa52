"""Passes over a plain DataLoader that can go on from the middle of an epoch.

A DataLoader has no state to save, but an epoch is decided by the generators as they were at its
start. So a rerun sets them back, and replays the epoch up to where it was.

That is exact only if the loader's draws do not depend on the training's, which are not replayed.
Once the training has drawn from a generator, the loader therefore gets a stream of its own in that
generator's place, until the epoch ends. A loader that draws nothing more never notices.
"""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from .generators import (
    bytes_in,
    generators_in,
    global_generators,
    global_states,
    reseed,
    set_global_states,
    set_state,
    state_of,
)

_END = object()
_DECIDED_AT_ONCE = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Passes:
    """Iterating gives the rest of the current epoch, and then moves on to the next."""

    def __init__(self, loader: Iterable[Any]) -> None:
        if isinstance(loader, data.DataLoader) and loader.num_workers:  # noqa: SIM102
            if not getattr(loader, "in_order", True):
                raise ValueError("a loader with in_order=False cannot be resumed; leave it True")
        self.loader = loader
        self.epoch = 0
        self.taken = 0
        """The batches of this epoch that have been handed out."""
        self.subset = _digest_of_subset(getattr(loader, "dataset", None))
        """Which samples of a larger data set the loader has, as after random_split."""
        self._own = generators_in(loader)
        self._generators = global_generators() | self._own
        self._start: dict[str, Any] | None = None
        """The generators' states as this epoch began, or None between epochs."""
        self._splits: dict[str, int] = {}
        """For each generator, the batch from which on the loader has its own stream."""
        self._streams: dict[str, Any] = {}
        """Each generator's state as the loader left it."""

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    @property
    def length(self) -> int | None:
        """The number of batches in an epoch, if the loader tells it."""
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "taken": self.taken,
            "length": self.length,
            "subset": self.subset,
            "start": self._start,
            "splits": dict(self._splits),
            "generators": {path: state_of(generator) for path, generator in self._own.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self.taken = state["epoch"], state["taken"]
        self._start, self._splits = state["start"], dict(state["splits"])
        self._set_states(state["generators"])

    def __iter__(self) -> Iterator[Any]:
        self._announce_epoch()
        skips = _draws_order_at_once(self.loader)
        if self._start is None:
            self._streams, self._splits = self._states(), {}
            start = dict(self._streams)
            batches = self._open()
            self._streams, self._start = self._states(), start
        else:
            batches = self._replay(self._start, skips)
        while (batch := next(batches, _END) if skips else self._fetch(batches)) is not _END:
            self.taken += 1
            yield batch
        self.epoch, self.taken, self._start, self._splits = self.epoch + 1, 0, None, {}

    def _announce_epoch(self) -> None:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        sampler, dataset = (getattr(self.loader, name, None) for name in ("sampler", "dataset"))
        inner = getattr(batch_sampler, "sampler", None)
        for each in {
            id(o): o for o in (self.loader, batch_sampler, inner, sampler, dataset)
        }.values():
            if callable(set_epoch := getattr(each, "set_epoch", None)):
                set_epoch(self.epoch)

    def _open(self) -> Iterator[Any]:
        """Persistent workers carry their generators from epoch to epoch, where no checkpoint can
        reach them. So each epoch gets new workers, whose seed takes no draw after the first."""
        loader = self.loader
        if isinstance(loader, data.DataLoader) and loader.persistent_workers:
            loader = copy.copy(loader)
            vars(loader).update(persistent_workers=False, _iterator=None)
            if self.epoch:
                seed = _seed_from(state_of(loader.generator or torch.default_generator), self.epoch)
                loader.generator = torch.Generator().manual_seed(seed)
        return iter(loader)

    def _replay(self, start: Mapping[str, Any], skips: bool) -> Iterator[Any]:
        """An iterator that has given `taken` batches. The generators end as they were."""
        found, found_globally = self._states(), global_states()
        taken, self.taken = self.taken, 0
        try:
            self._set_states(start)
            batches: Any = self._open()
            self._streams = self._states()
            while self.taken < taken:
                if skips:
                    next(batches._sampler_iter, None)
                else:
                    self._fetch(batches, replaying=True)
                self.taken += 1
        finally:
            self.taken = taken
            self._set_states(found)
            set_global_states(found_globally)
        return batches  # type: ignore[no-any-return]

    def _fetch(self, batches: Iterator[Any], replaying: bool = False) -> Any:
        outside = {}
        for path, generator in self._generators.items():
            state = state_of(generator)
            unsplit = not replaying and path not in self._splits
            if unsplit and bytes_in(state) != bytes_in(self._streams[path]):
                self._splits[path] = self.taken
            split = self._splits.get(path, self.taken + 1)
            if split <= self.taken:
                outside[path] = state
                set_state(generator, self._streams[path])
            if split == self.taken:
                reseed(generator, _seed_from(self._streams[path], self.epoch))
        try:
            return next(batches, _END)
        finally:
            self._streams = self._states()
            self._set_states(outside)

    def _states(self) -> dict[str, Any]:
        return {path: state_of(generator) for path, generator in self._generators.items()}

    def _set_states(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self._generators.keys():
            set_state(self._generators[path], states[path])


def _digest_of_subset(dataset: Any) -> str:
    digest = hashlib.sha256()
    while isinstance(dataset, data.Subset):
        digest.update(torch.as_tensor(dataset.indices, dtype=torch.int64).cpu().numpy().tobytes())
        dataset = dataset.dataset
    return digest.hexdigest()[:16]


def _seed_from(state: Any, epoch: int) -> int:
    digest = hashlib.sha256(b"%d %b" % (epoch, bytes_in(state))).digest()
    return int.from_bytes(digest[:7], "little")


def _draws_order_at_once(loader: Any) -> bool:
    """Whether batches can be skipped without loading them. The order must be fixed with the first
    batch, and the samples must be loaded in this process, whose generators a checkpoint has."""
    if (
        not isinstance(loader, data.DataLoader)
        or type(loader).__iter__ is not data.DataLoader.__iter__
    ):
        return False
    if loader.num_workers or isinstance(loader.dataset, data.IterableDataset):
        return False
    sampler: Any = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    while type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is data.RandomSampler:
        once = not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        return once or sampler.generator is None
    return type(sampler) in _DECIDED_AT_ONCE
