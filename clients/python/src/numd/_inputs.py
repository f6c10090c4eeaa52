"""Makes NumPy arrays of the caller's values, and refuses those that would lose their meaning.

A tensor has only numbers and a shape, so `numpy.asarray` would drop a mask or a label unnoticed.
"""

import sys
from collections.abc import Iterable, Mapping
from itertools import chain, combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray


def to_numpy(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, str):
        raise TypeError(
            "a str is not a tensor; for the buffer of that name, pass "
            f"client.buffer({value.removeprefix('@')[:255]!r})"
        )
    if isinstance(value, Mapping):
        raise TypeError(
            f"a {type(value).__name__} is not a tensor; if it holds a call's outputs, pick one by "
            "its name"
        )
    if hasattr(value, "toarray"):
        raise TypeError(f"numd takes dense arrays; call toarray() on a {type(value).__name__}")
    array = np.asanyarray(value)
    parts = [value]
    if isinstance(value, list | tuple):
        # NumPy makes NaN of a masked number, so a list without one need not be walked to its end.
        is_sound = array.dtype.kind in "iuf" and not np.isnan(array).any()
        parts = _arrays_in(value, array.ndim - 1 if is_sound else array.ndim)
    for part in (array, *parts):  # a netCDF variable, for one, converts to a masked array
        refuse_masked(part)
    check_labels(parts)
    return np.asarray(array)


def _arrays_in(nested: list[Any] | tuple[Any, ...], depth: int) -> list[Any]:
    """The items that are not lists, down to that depth."""
    found: list[Any] = []
    rows = [nested]
    for _ in range(depth):
        rows = list(chain.from_iterable(rows))
        if not set(map(type, rows)) <= {list, tuple}:
            found += [each for each in rows if not isinstance(each, list | tuple)]
            rows = [each for each in rows if isinstance(each, list | tuple)]
    return found


def refuse_masked(value: object) -> None:
    """The masked arrays of NumPy and its like have `mask`, and torch's has `get_mask`."""
    if hasattr(value, "mask" if isinstance(value, np.ndarray) else "get_mask"):
        raise TypeError(
            f"numd has no masks, and would use the values that this {type(value).__name__} hides; "
            "fill its masked elements in, or leave them out"
        )


def check_labels(values: Iterable[object], inherited: Iterable[Any] = ()) -> list[Any]:
    """Raises if pandas would pair the elements of these differently than their positions do.

    Returns their distinct axes, which a call that takes the result can pass as `inherited`.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return []
    kinds = (pandas.Series, pandas.DataFrame)
    own = (axis for value in values if isinstance(value, kinds) for axis in value.axes)
    axes: list[Any] = []
    for axis in chain(inherited, own):
        if not any(map(axis.equals, axes)):
            axes.append(axis)
    # A CSV file gives the same labels as numbers down the side, and as text along the top.
    labelings = dict.fromkeys(
        tuple(axis.map(str).tolist()) for axis in axes if _has_peer(axis, axes)
    )
    for ours, theirs in combinations(labelings, 2):
        if _clash(ours, theirs):
            at = next(i for i in range(len(ours)) if ours[i] != theirs[i])
            raise ValueError(
                f"the pandas labels disagree: position {at} is {ours[at]!r} on one axis and "
                f"{theirs[at]!r} on another, and numd goes by position; "
                "put them in one order with reindex(), or drop them with to_numpy()"
            )
    return axes


def _has_peer(axis: Any, axes: list[Any]) -> bool:
    return any(len(other) == len(axis) and not other.equals(axis) for other in axes)


def _clash(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    """pandas numbers an axis without labels from 0, which says nothing against other labels."""
    if len(ours) != len(theirs):
        return False
    if tuple(map(str, range(len(ours)))) in (ours, theirs):
        return set(ours) == set(theirs)
    return not set(ours).isdisjoint(theirs)
