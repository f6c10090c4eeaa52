"""Compares and merges settings: nests of dicts, sequences and plain values.

A rerun knows three versions of a hyperparameter: how the first script started it, what training has
made of it, and how this script starts it. Where the two scripts agree, training's value holds.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


class Difference(NamedTuple):
    path: tuple[Any, ...]
    old: Any
    new: Any


def plain(value: Any) -> Any:
    """A copy that later writes cannot reach, with numbers and lists for tensors and arrays."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, dict):
        copy = value.copy()  # A Counter stays one.
        for key, item in value.items():
            copy[key] = plain(item)
        return copy
    if isinstance(value, deque):
        return deque(map(plain, value), value.maxlen)
    return value.copy() if isinstance(value, set) else value


def difference(old: Any, new: Any, *, shared_keys: bool = False) -> Difference | None:
    """The first one, if there is any. With `shared_keys`, a key that one side lacks is none."""
    if type(old) is dict and type(new) is dict:
        keys = [key for key in old if key in new] if shared_keys else old | new
        pairs = [(key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in keys]
    elif _are_sequences(old, new) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        return None if old == new or (old != old and new != new) else Difference((), old, new)
    for key, before, now in pairs:
        if found := difference(before, now, shared_keys=shared_keys):
            return found._replace(path=(key, *found.path))
    return None


def merge(old: Any, trained: Any, new: Any) -> Any:
    """`trained`, with the values in which `new` differs from `old`."""
    if not difference(old, new):
        return trained
    if type(old) is type(trained) is type(new) is dict:
        shared = [key for key in trained if key in old and key in new]
        added = {key: value for key, value in new.items() if key not in old}
        return added | trained | {key: merge(old[key], trained[key], new[key]) for key in shared}
    if _are_sequences(old, trained, new) and len(old) == len(new) <= len(trained):
        return type(trained)([*map(merge, old, trained, new), *trained[len(new) :]])
    if isinstance(trained, Tensor):
        return torch.tensor(new, dtype=trained.dtype, device=trained.device)
    return plain(new)


def merge_group(
    old: Mapping[str, Any], trained: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """As `merge`, for an optimizer's group. Its lr is wherever a schedule has taken it, so a new
    rate scales it. A warm-up may start at 0, and a scheduler keeps the full rate as initial_lr."""
    group: dict[str, Any] = dict(merge(old, trained, new))
    key = "initial_lr" if "initial_lr" in old and "initial_lr" in new else "lr"
    before, now = old.get(key), new.get(key)
    if before == now and "lr" in trained:
        group["lr"] = trained["lr"]
    elif isinstance(before, int | float) and isinstance(now, int | float) and before:
        for name in {"lr", "initial_lr"} & trained.keys():
            if plain(trained[name]) == before:  # Scaling could miss the new rate by a rounding.
                group[name] = merge(before, trained[name], now)
            else:
                group[name] = trained[name] * (now / before)
    return group


def _are_sequences(*values: Any) -> bool:
    return all(type(value) in (list, tuple) for value in values)
