"""The ranks of torch.distributed that make one Run, and how they come to agree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import distributed

from ... import _errors

_Value = TypeVar("_Value")

_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""A gloo group for each world. Its messages need no GPU, and cannot mix with the training's."""


class Team:
    """A trainer that is alone is a team of one, whose `rank` is None."""

    def __init__(self) -> None:
        self.rank: int | None = None
        self.size = 1
        if distributed.is_available() and distributed.is_initialized():
            self.size = distributed.get_world_size()
        if self.size > 1:
            self.rank, world = distributed.get_rank(), distributed.group.WORLD
            if world not in _groups:
                _groups[world] = distributed.new_group(backend="gloo")

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, in order of rank. All ranks must call this."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, _groups[distributed.group.WORLD])
        return values

    def agree(self, work: Callable[[], _Value]) -> list[_Value]:
        """As `gather`, for what `work` returns. If it raises on any rank, this raises on all."""
        try:
            value = work()
        except Exception as error:
            self._share_failure(error)
            raise
        return self._share_success(value)

    @contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block before all have, and if it raises on any, it raises on all."""
        try:
            yield
        except Exception as error:
            self._share_failure(error)
            raise
        self._share_success(None)

    def _share_failure(self, error: Exception) -> None:
        with suppress(RuntimeError):  # The other ranks may be gone, and this error says why.
            self.gather(((_known_class(error), str(error)), None))

    def _share_success(self, value: _Value) -> list[_Value]:
        outcomes: list[tuple[Any, _Value]] = self.gather((None, value))
        for rank, (failure, _) in enumerate(outcomes):
            if failure:
                raise failure[0](f"on rank {rank}: {failure[1]}")
        return [value for _, value in outcomes]


def _known_class(error: Exception) -> type[Exception]:
    """A class of the error that every rank has, and that takes just a message."""
    if isinstance(error, _errors.Error):
        return type(error)
    plain = (TypeError, ValueError)
    return next((kind for kind in plain if isinstance(error, kind)), RuntimeError)
