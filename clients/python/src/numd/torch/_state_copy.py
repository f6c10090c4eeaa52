"""A copy of the daemon's state that the trainer can read and write until the next step."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._state import StateArrays

Entries = dict[Tensor, dict[str, Any]]


class StateCopy:
    """`fetched` is the daemon's state at `step`. It is on the CPU, and the trainer never gets it.
    It is what the daemon has `stored`, and the state that other parameters are `implied` to have.

    `entries` is the trainer's. An entry is the fetched dict itself until `arrays` lends it out.
    Writes are found by comparing the two, since no version counter records those through `.data`.
    """

    def __init__(
        self,
        stored: Mapping[Tensor, StateArrays],
        step: int,
        implied: Mapping[Tensor, StateArrays] | None = None,
    ) -> None:
        self.stored = stored
        self.fetched = {**stored, **(implied or {})}
        self.step = step
        self.entries: Entries = dict(self.fetched)
        self._recent: deque[Tensor] = deque()

    def arrays(self, param: Tensor) -> dict[str, Any]:
        """The parameter's entry, with its tensors on its device as torch has them."""
        if self.entries.setdefault(param, {}) is self.fetched.get(param):
            # A loop over all the state must not gather it on the device. The loop's variables
            # still hold the entry before this one, so it is the one before that which goes back.
            if len(self._recent) == 2:
                self._take_back(self._recent.popleft())
            self._recent.append(param)
            self._lend(param)
        return self.entries[param]

    def is_written(self) -> bool:
        return any(self._is_written(param) for param in self.entries.keys() | self.fetched.keys())

    def check_writes(self) -> None:
        """Refuses a write to one state array that means something only together with others."""
        for param, fetched in self.fetched.items():
            arrays = self.entries.get(param, {})
            for array_name in arrays.keys() & fetched.keys():
                partners = _partners(array_name, fetched)
                if (
                    any(fetched[each].any() for each in partners)
                    and all(same(arrays.get(each), fetched[each]) for each in partners)
                    and not same(arrays[array_name], fetched[array_name])
                ):
                    raise ValueError(
                        f"{array_name} can only be changed together with {' and '.join(partners)}; "
                        "to clear it, zero them all"
                    )

    def give_up(self) -> Entries:
        """Ends this copy, and returns those of its tensors that the trainer still holds."""
        return {param: held for param in list(self.entries) if (held := self._release(param))}

    def _is_written(self, param: Tensor) -> bool:
        arrays, fetched = self.entries.get(param, {}), self.fetched.get(param, {})
        return arrays is not fetched and (
            arrays.keys() != fetched.keys() or not all(same(arrays[k], fetched[k]) for k in arrays)
        )

    def _lend(self, param: Tensor) -> None:
        with torch.inference_mode(False):  # A tensor that is made in that mode is read-only.
            self.entries[param] = {
                array_name: tensor.to("cpu" if array_name == "step" else param.device, copy=True)
                for array_name, tensor in self.fetched[param].items()
            }

    def _take_back(self, param: Tensor) -> None:
        if not self._is_written(param) and (held := self._release(param)):
            self._lend(param)
            self.entries[param] |= held

    def _release(self, param: Tensor) -> StateArrays:
        """Lets go of the entry's tensors, and returns those that outlive that."""
        fetched = self.fetched.get(param, {})
        if self.entries[param] is fetched:
            return {}
        traces = {k: _Trace(v) for k, v in self.entries[param].items() if isinstance(v, Tensor)}
        self.entries[param] = fetched
        return {k: tensor for k, trace in traces.items() if (tensor := trace.follow()) is not None}


class _Trace:
    """A weak reference that lasts as long as any view of the tensor's memory does."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def follow(self) -> Tensor | None:
        tensor, storage = self._tensor(), self._storage()
        if tensor is not None or storage is None:
            return tensor
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._geometry)


def same(value: object, known: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and (value.dtype, value.shape, value.layout) == (known.dtype, known.shape, known.layout)
        and torch.allclose(value.to(known.device), known, rtol=0, atol=0, equal_nan=True)
    )


def _partners(array_name: str, arrays: StateArrays) -> list[str]:
    """Codes have their scales, and M-FAC's window has the products of its rows."""
    if arrays[array_name].dtype == torch.uint8:
        return [other for other in arrays if other.startswith(f"{array_name}.")]
    return ["gram"] if array_name == "window" and "gram" in arrays else []
