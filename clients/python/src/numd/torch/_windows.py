"""The state of the algorithms that keep a window of gradients.

M-FAC's window spans a group. A state file has it under the group's number, which changes as frozen
groups come in; here it lies with the group's first parameter, as torch.optim.LBFGS keeps its own.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
_PARAMETER_ARRAYS = ("step", "master")


def spans_groups(algorithm: str) -> bool:
    return algorithm in ("mfac", "sparse_mfac")


def group_name(index: int) -> str:
    return f"/group{index}"


def empty_window(settings: Mapping[str, Any], count: int) -> dict[str, Tensor]:
    """State for `count` elements that holds no gradient. Rows of zeros may count as written."""
    m = settings["m"]
    if settings["algorithm"] == "microadam":
        ranges = -(-count // settings["quant_block"])
        return _sparse_rows(settings, count, torch.bfloat16) | {
            "error": _zeros(torch.uint8, -(-count // 2)),
            "error.lo": _zeros(torch.bfloat16, ranges),
            "error.hi": _zeros(torch.bfloat16, ranges),
        }
    gram = {"gram": _zeros(torch.float64, m, m)}
    if settings["algorithm"] == "mfac":
        return gram | {"window": _zeros(torch.float32, m, count)}
    dtype = _DTYPES[settings["state_dtype"]]
    return gram | _sparse_rows(settings, count, dtype) | {"error": _zeros(dtype, count)}


def split_group(
    settings: Mapping[str, Any],
    counts: Mapping[str, int],
    state: Mapping[str, Mapping[str, Any]],
    step: int,
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The arrays of a group whose parameters have so many elements, and those of each parameter."""
    names = list(counts)
    counted = {"step": step}
    lacking = [name for name in names if not state.get(name)]
    if lacking == names:
        return empty_window(settings, sum(counts.values())) | counted, dict.fromkeys(names, counted)
    if lacking:
        raise ValueError(
            f"the saved window of its group does not cover {lacking[0]}; "
            "freeze the parameters that were frozen when the state was saved"
        )
    first = dict(state[names[0]])
    own = {name: dict(state[name]) for name in names}
    own[names[0]] = {
        array_name: first.pop(array_name) for array_name in _PARAMETER_ARRAYS if array_name in first
    }
    return first | counted, own


def _sparse_rows(settings: Mapping[str, Any], count: int, dtype: torch.dtype) -> dict[str, Tensor]:
    block, m = settings["topk_block"], settings["m"]
    kept, kept_last = (math.ceil(size * settings["density"]) for size in (block, count % block))
    entries = count // block * kept + kept_last
    indices = (torch.arange(entries, device="cpu") % kept).to(torch.int16).repeat(m, 1)
    return {"window": _zeros(dtype, m, entries), "window.indices": indices}


def _zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")
