"""What torch.distributed.checkpoint (DCP) needs from an optimizer, beyond torch.optim's interface.

DCP steps an optimizer whose `state` is empty, loads only the state arrays that the optimizer
already has, and keeps nothing of a state_dict but `state` and `param_groups`. So DCP is shown every
state array, even before the first step, and the header travels as one more array of each parameter:
the stamp.

DCP also casts whatever it loads to the dtype that it finds, but refuses another shape. So 8-bit
codes travel under a name of their own, and a decoy of no parameter's shape takes the array's name.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ._state import SCALES

_PACKAGE = "torch.distributed.checkpoint."
_CODES = ".codes"
_DECOY_SHAPE = (0, 8)
_STAMP = "numd"
_STAMP_BYTES = 512  # DCP loads into tensors of the same shape, so every stamp is padded to this.


def is_calling() -> bool:
    """Whether DCP itself called the function that asks."""
    return next(name for name in _callers() if not name.startswith("numd.")).startswith(_PACKAGE)


def is_running() -> bool:
    """Whether DCP is any of the callers, as it is through a trainer's wrapper."""
    return any(name.startswith(_PACKAGE) for name in _callers())


def _callers() -> Iterator[str]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", "")


def stamped(
    header: Mapping[str, Any], arrays: Mapping[str, Tensor], placeholders: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A parameter's state for DCP. `placeholders` are zeros for arrays that it may yet get."""
    text = json.dumps({**header, "slots": list(arrays)}).encode().ljust(_STAMP_BYTES)
    stamp = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
    state = {**placeholders, **arrays, _STAMP: stamp}
    for coded in [array_name for array_name in state if array_name + SCALES in state]:
        state[coded + _CODES] = state[coded]
        state[coded] = torch.empty(_DECOY_SHAPE, device="cpu")
    return state


def unstamped(saved: Mapping[str, Any]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Undoes `stamped`. The header is None for state that did not come that way."""
    arrays = dict(saved)
    for codes in [array_name for array_name in saved if array_name.endswith(_CODES)]:
        arrays[codes.removesuffix(_CODES)] = arrays.pop(codes)
    stamp = arrays.pop(_STAMP, None)
    # A torch.optim optimizer that loads a stamp converts it to floats, and then steps on.
    if stamp is None or stamp.dtype != torch.uint8:
        return None, arrays
    header = json.loads(bytes(stamp.tolist()))
    real = header.pop("slots")
    if lacking := [array_name for array_name in real if array_name not in arrays]:
        raise ValueError(
            f"the checkpoint has {lacking[0]}, which torch.distributed.checkpoint left out because "
            "this optimizer keeps none; make it with the arguments that the saved one had"
        )
    return header, {
        array_name: value
        for array_name, value in arrays.items()
        if array_name in real or value.any()
    }
