"""`optimizer.state`: a mapping like torch's, over state that lies in the daemon.

The first use fetches a copy, and the next step sends it back if it has been written. A trainer that
leaves `state` alone pays nothing.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._errors import Error, QuotaExceeded
from . import _dcp
from ._state import StateArrays
from ._state_copy import Entries, StateCopy, same

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Source:
    """What the state needs from its optimizer."""

    has: Callable[[object], bool]
    """Whether that is one of its parameters."""
    fetch: Callable[[], StateCopy]
    store: Callable[[Entries], None]
    for_dcp: Callable[[StateCopy], Mapping[Tensor, StateArrays]]


class StateCache:
    """Keeps the trainer's copy of the state, if there is one, in step with the daemon."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.view = State(self)
        self._copy: StateCopy | None = None
        self._dcp_arrays: dict[Tensor, list[str]] | None = None
        self._held: list[tuple[Tensor, str, Tensor, Tensor]] = []
        """Tensors that await the next copy: the parameter, the key, the tensor and its values."""

    def current(self) -> StateCopy:
        if self._copy is None:
            self._copy = self.source.fetch()
            self._update_held(self._copy)
        return self._copy

    def dcp_arrays(self, param: Tensor) -> list[str]:
        if self._dcp_arrays is None:
            state = self.source.for_dcp(self.current())
            self._dcp_arrays = {param: list(arrays) for param, arrays in state.items()}
        return self._dcp_arrays.get(param, [])

    def flush(self) -> bool:
        """Sends the copy if it has been written, and says whether it had. `refresh` must follow.

        Writes that are refused are undone. After any other failure they are sent again.
        """
        if self._copy is None and not self._held:
            return False
        copy = self.current()
        if not copy.is_written():
            return False
        try:
            copy.check_writes()
            self.source.store(copy.entries)
        except QuotaExceeded:
            self.forget()
            raise
        except ValueError as cause:
            self.forget()
            raise ValueError(f"the writes to optimizer.state are undone: {cause}") from cause
        return True

    def refresh(self) -> bool:
        """Drops the copy. Tensors that the trainer holds get the daemon's values, as they would
        be the state itself in torch. Says whether there were any."""
        if self._copy is None:
            return False
        held = self._copy.give_up()
        self.forget()
        for param, arrays in held.items():
            self._held += [(param, k, tensor, tensor.clone()) for k, tensor in arrays.items()]
        if held:
            with suppress(Error):  # A step that was taken must not raise. `flush` tries again.
                self.current()
        return bool(held)

    def commit(self) -> None:
        if self.flush():
            self.refresh()

    def take(self) -> StateCopy:
        """The daemon's state with every write in it, for the caller to keep."""
        self.commit()
        copy = self.current()
        self.refresh()
        return copy

    def replace(self, entries: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """The old view keeps its entries and becomes a plain mapping, as torch's dict would."""
        if entries is self.view:
            return
        checked = {param: self.entry(param, arrays) for param, arrays in entries.items()}
        old = self.current()
        self.view.detach(old)
        self.view, self._copy = State(self), StateCopy(old.fetched, old.step)
        self._copy.entries = checked
        self.commit()

    def forget(self) -> None:
        self._copy, self._dcp_arrays, self._held = None, None, []

    def entry(self, param: object, arrays: object) -> dict[str, Any]:
        """A dict is kept rather than copied, since the trainer may go on to fill it."""
        if not self.source.has(param):
            raise KeyError("the keys of optimizer.state are the optimizer's parameters")
        if not isinstance(arrays, Mapping):
            raise TypeError(f"a parameter's state is a dict, not a {type(arrays).__name__}")
        return arrays if isinstance(arrays, dict) else dict(arrays)

    def _update_held(self, copy: StateCopy) -> None:
        held, self._held = self._held, []
        if not all(same(tensor, values) for _, _, tensor, values in held):
            raise RuntimeError(
                "a tensor of optimizer.state was written while numd was out of reach, and may have "
                "been out of date; that write is undone, so read optimizer.state again"
            )
        for param, array_name, tensor, _ in held:
            if array_name in copy.fetched.get(param, ()):
                with torch.no_grad():
                    copy.arrays(param)[array_name] = tensor.copy_(copy.fetched[param][array_name])


class _View(MutableMapping[_Key, Any]):
    """Prints, copies and pickles as the dict that it stands for."""

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def copy(self) -> dict[_Key, Any]:
        return dict(self)


class ParameterState(_View[str]):
    """One parameter's state arrays. A view holds none of them, so keeping it costs a step nothing.

    The constructor is a dict's, since trainers rebuild a mapping by calling its type.
    """

    def __init__(self, arrays: Mapping[str, Any] | None = None) -> None:
        own = dict(arrays or {})
        self._arrays: Callable[[], dict[str, Any]] = lambda: own
        self._dcp_arrays: Callable[[], list[str]] = lambda: list(own)

    @classmethod
    def view(
        cls, arrays: Callable[[], dict[str, Any]], dcp_arrays: Callable[[], list[str]]
    ) -> "ParameterState":
        state = cls()
        state._arrays, state._dcp_arrays = arrays, dcp_arrays
        return state

    def detach(self) -> None:
        arrays = self._arrays()
        self._arrays = lambda: arrays

    def __getitem__(self, array_name: str) -> Any:
        return self._arrays()[array_name]

    def __setitem__(self, array_name: str, value: Any) -> None:
        self._arrays()[array_name] = value

    def __delitem__(self, array_name: str) -> None:
        del self._arrays()[array_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._dcp_arrays() if _dcp.is_calling() else list(self._arrays()))

    def __len__(self) -> int:
        return len(self._arrays())


class State(_View[Tensor]):
    """State arrays by parameter. As in torch's defaultdict, a parameter may have none."""

    def __init__(self, cache: StateCache) -> None:
        self._cache = cache
        self._current: Callable[[], StateCopy] = cache.current
        self._views: WeakValueDictionary[Tensor, ParameterState] = WeakValueDictionary()

    def detach(self, copy: StateCopy) -> None:
        self._current = lambda: copy

    def __getitem__(self, param: Tensor) -> ParameterState:
        if param not in self:
            self._current().entries[param] = self._cache.entry(param, {})
        view = ParameterState.view(
            lambda: self._current().arrays(param), lambda: self._cache.dcp_arrays(param)
        )
        return self._views.setdefault(param, view)

    def __setitem__(self, param: Tensor, arrays: Mapping[str, Any]) -> None:
        if arrays is not self._views.get(param, self):
            entry = self._cache.entry(param, arrays)
            self._detach_view(param)
            self._current().entries[param] = entry

    def __delitem__(self, param: Tensor) -> None:
        self._detach_view(param)
        del self._current().entries[param]

    def __contains__(self, param: object) -> bool:
        return param in self._current().entries

    def __iter__(self) -> Iterator[Tensor]:
        return iter(list(self._current().entries))

    def __len__(self) -> int:
        return len(self._current().entries)

    def __bool__(self) -> bool:
        return _dcp.is_calling() or len(self) > 0

    # The inherited methods would find an entry for any parameter, since reading one makes it.

    def get(self, param: Tensor, default: Any = None) -> Any:
        return super().get(param) if param in self else default

    def setdefault(self, param: Tensor, default: Any = None) -> Any:
        if param not in self:
            self[param] = default
        return self[param]

    def pop(self, param: Tensor, *default: Any) -> Any:
        if param in self:
            return super().pop(param)
        if not default:
            raise KeyError(param)
        return default[0]

    def clear(self) -> None:
        for param in self:
            del self[param]
        self._cache.commit()

    def _detach_view(self, param: Tensor) -> None:
        """An entry that is replaced or removed stays whole for whoever holds it."""
        if (view := self._views.pop(param, None)) is not None:
            view.detach()
