"""Lightning's training data, with a place that a rerun can go back to."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from .feed import Feed, length_of


class NotedLoader(Iterable[Any]):
    """A mixin for CombinedLoader, through which Lightning fetches every training batch."""

    flattened: list[Any]
    feed: Feed
    requested: Any  # the global generators' states before the script's train_dataloader()
    _passes: int
    _saves_ahead: bool
    _states_before: list[Any] | None

    @staticmethod
    def adopt(loader: Any, requested: Any) -> Any:
        if not isinstance(loader, NotedLoader):
            loader.__class__ = _mixed_into(type(loader))  # type: ignore[arg-type]
        loader.feed, loader.requested, loader._passes = Feed(), requested, 0
        return loader

    def __iter__(self) -> Any:
        lengths = list(map(length_of, self.flattened))
        self._passes += 1
        # Lightning stays a batch ahead of a stream, and that batch must be fetched again.
        self._saves_ahead = None in lengths and self._is_stateful()
        self._states_before = None
        self.feed.begin(self.flattened, [length for length in lengths if length])
        return super().__iter__()

    def __next__(self) -> Any:
        if self._saves_ahead:
            self._states_before = self._states()
        return self.feed.fetch(super().__next__)  # type: ignore[misc]

    def place(self) -> dict[str, Any]:
        return {
            "feed": self.feed.state_dict(),
            "requested": self.requested,
            "first": self._passes == 1,
            "states": (self._states_before or self._states()) if self._is_stateful() else None,
        }

    def go_to(self, place: Mapping[str, Any], fetcher: Any) -> None:
        """Starts the epoch again, and brings Lightning's `fetcher` to where it was."""
        if place["first"]:  # Persistent workers draw a seed only when they are first started.
            self.reset()  # type: ignore[attr-defined]
            self._passes = 0
        if place["states"] and self._is_stateful():
            for loader, state in zip(self.flattened, place["states"], strict=True):
                loader.load_state_dict(state)
            with self.feed.repeating_last(place["feed"]):
                iter(fetcher)
            return
        self.feed.start_replay(place["feed"])
        iter(fetcher)
        with suppress(StopIteration):
            while self.feed.count < place["feed"]["count"]:
                next(fetcher)

    def _is_stateful(self) -> bool:
        return all(hasattr(loader, "load_state_dict") for loader in self.flattened)

    def _states(self) -> list[Any]:
        return [loader.state_dict() for loader in self.flattened]


@cache
def _mixed_into(kind: type) -> type:
    return type(kind.__name__, (NotedLoader, kind), {})
