"""The header and the groups of a state_dict, whether numd, torch.optim or DCP gives it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _dcp
from ._members import Member
from ._options import DECOUPLED
from ._sharded import as_shards
from ._state import SCALES

_FORMAT = 2  # Every earlier one must keep loading. Only 8-bit arrays need more than format 1.
_ADAMS = {"adam", "adamw"}  # They differ only in their defaults.


def header_of(settings: Mapping[str, Any], step: int, *, packed: bool = False) -> dict[str, Any]:
    return {"format": _FORMAT if packed else 1, "step": step, **settings}


def has_codes(state: Mapping[Any, Mapping[str, Any]]) -> bool:
    return any(array_name.endswith(SCALES) for arrays in state.values() for array_name in arrays)


def packed(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Makes each 8-bit array a dict of its codes and scales, on which torch.optim's step fails.

    It would take bare codes for values, and its SGD would take a missing array for a fresh start.
    """
    return {
        array_name: {"codes": value, "absmax": arrays[array_name + SCALES]}
        if array_name + SCALES in arrays
        else value
        for array_name, value in arrays.items()
        if not array_name.endswith(SCALES)
    }


def unpacked(arrays: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(arrays)
    for array_name, value in arrays.items():
        if isinstance(value, Mapping) and value.keys() == {"codes", "absmax"}:
            flat |= {array_name: value["codes"], array_name + SCALES: value["absmax"]}
    return flat


def without_numpy(value: Any) -> Any:
    """torch.load refuses NumPy's arrays and scalars under weights_only=True."""
    if isinstance(value, np.ndarray | np.generic):
        return tuple(value.tolist()) if value.ndim else value.item()
    return type(value)(map(without_numpy, value)) if type(value) in (tuple, list) else value


def saved_state(
    saved: Mapping[str, Any], members: Mapping[Any, Member], settings: Mapping[str, Any]
) -> tuple[dict[Any, dict[str, Any]], int]:
    """The arrays by key, and the count of steps. Refuses state of another kind than `settings`."""
    stamp, state = None, {}
    for key, arrays in saved["state"].items():
        arrays = unpacked(arrays)
        if key in members:
            arrays = as_shards(members[key], arrays, whole=True)
        found, state[key] = _dcp.unstamped(arrays)
        stamp = stamp or found
    header = saved.get("numd")
    if header is None:
        counts = [int(arrays.get("step", 1)) for arrays in state.values() if arrays]
        header = stamp or header_of({} if has_codes(state) else {"state": "fp32"}, 0)
        # The stamp is the loading optimizer's own if the checkpoint is torch.optim's.
        header["step"] = max([header["step"], *counts])
    if header["format"] > _FORMAT:
        raise ValueError(f"the state has format {header['format']}, which needs a later numd")
    for key, value in settings.items():
        if header.get(key, value) != value and {header[key], value} != _ADAMS:
            raise ValueError(f"the state was saved with {key}={header[key]!r}, not {value!r}")
    return state, int(header["step"])


def saved_groups(
    saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], keeps_decoupled: bool
) -> list[dict[str, Any]]:
    """`groups` with the saved values in place of their own.

    `keeps_decoupled` is for AdamW, in which loading never turns decoupled decay off, as in torch.
    """
    algorithm = saved.get("numd", {}).get("algorithm")
    # In format 1, a group without the key decays as its algorithm does by default.
    implied = {DECOUPLED: algorithm == "adamw"} if algorithm in _ADAMS else {}
    return [
        {**ours, **implied, **theirs}
        | ({DECOUPLED: True} if keeps_decoupled and ours[DECOUPLED] else {})
        for ours, theirs in zip(groups, saved["param_groups"], strict=True)
    ]
