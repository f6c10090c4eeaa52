"""Converts between the daemon's state files and state as torch keeps it: arrays by parameter."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _safetensors
from ._members import Member
from ._windows import empty_window, group_name, spans_groups, split_group

StateArrays = dict[str, Tensor]

_BLOCK_SIZE = 256
SCALES = ".absmax"  # It ends the name of an 8-bit array's scales.
_HISTORY = "grad_norm_history"
_HISTORY_LENGTH = 100
_CODE_OF_ONE = 255
_ADAM_ARRAYS = {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"}
# What a parameter has before its first step: each array, and the hyperparameter that calls for it.
_FIRST_ARRAYS: dict[str, Mapping[str, str | None]] = {
    "sgd": {},
    "lars": {},
    "adam": _ADAM_ARRAYS,
    "adamw": _ADAM_ARRAYS,
    "lamb": _ADAM_ARRAYS,
    "rmsprop": {"square_avg": None, "grad_avg": "centered", "momentum_buffer": "momentum"},
    "adagrad": {"sum": None},
    "lion": {"exp_avg": None},
    "ademamix": {"exp_avg": None, "exp_avg_sq": None, "exp_avg_slow": None},
}


def read_state(file: bytes) -> tuple[dict[str, StateArrays], int]:
    """The arrays of each parameter that has been stepped or given state, by name; and the step."""
    tensors, metadata = _safetensors.loads(file, device="cpu")
    owners: dict[str, StateArrays] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, _, array_name = key.rpartition(":")
        owners[name][array_name] = tensor
    definition = json.loads(metadata["definition"])
    state = _by_parameter(definition, owners)
    return {
        name: state[name]
        for group in definition.get("groups", [definition])
        for name in group["params"]
        if not _is_unstepped(state[name], definition, group)
    }, int(metadata["step"])


def write_state(
    definition: Mapping[str, Any],
    members: Mapping[str, Member],
    state: Mapping[str, Mapping[str, Any]],
    step: int,
) -> bytes:
    """A state file. A parameter that has nothing in `state` is as before its first step."""
    owners = _by_owner(definition, members, state, step)
    tensors = {
        f"{name}:{array_name}": own[array_name]
        for name, own in owners.items()
        for array_name in own
    }
    metadata = {"format": 1, "definition": definition, "step": step, "block_size": _BLOCK_SIZE}
    return _safetensors.dumps(tensors, {key: json.dumps(value) for key, value in metadata.items()})


def whole_state(
    definition: Mapping[str, Any],
    members: Mapping[str, Member],
    state: Mapping[str, Mapping[str, Any]],
    step: int,
) -> dict[str, StateArrays]:
    """`state`, in which a parameter that has nothing gets the state arrays that it starts with."""
    return _by_parameter(definition, _by_owner(definition, members, state, step))


def blank_arrays(
    member: Member, settings: Mapping[str, Any], group: Mapping[str, Any]
) -> StateArrays:
    """Zeros in the form of the state arrays that are absent until a step sets them."""
    arrays = {}
    if settings["algorithm"] in ("sgd", "lars") and group["momentum"]:
        arrays = _filled("momentum_buffer", member, settings, 0)
    if group.get("percentile_clipping", 100) < 100:
        arrays[_HISTORY] = _full((_HISTORY_LENGTH,), 0, torch.float32)
    return {array_name: tensor.zero_() for array_name, tensor in arrays.items()}


def _by_owner(
    definition: Mapping[str, Any],
    members: Mapping[str, Member],
    state: Mapping[str, Mapping[str, Any]],
    step: int,
) -> dict[str, StateArrays]:
    """The state arrays of each parameter and each group, as a state file has them."""
    owners = {}
    for index, group in enumerate(definition["groups"]):
        own = state
        if spans_groups(definition["algorithm"]):
            counts = {name: members[name].shape.numel() for name in group["params"]}
            window, own = split_group(definition, counts, state, step)
            owners[group_name(index)] = _converted(window, definition, step)
        for name in group["params"]:
            member = members[name]
            saved = own.get(name) or _unstepped(member, definition, group)
            arrays = owners[name] = _converted(saved, definition, step)
            # A switch that was turned on after the parameter's last step has no state array yet.
            for array_name, switch in _FIRST_ARRAYS.get(definition["algorithm"], {}).items():
                if switch and group[switch] and array_name not in arrays:
                    arrays |= _filled(array_name, member, definition, 0)
            if definition["master"] and member.dtype != torch.float32 and "master" not in arrays:
                arrays["master"] = member.tensor.detach().to("cpu", torch.float32).contiguous()
    return owners


def _by_parameter(
    definition: Mapping[str, Any], owners: dict[str, StateArrays]
) -> dict[str, StateArrays]:
    for index, group in enumerate(definition.get("groups", ())):
        if window := owners.pop(group_name(index), None):
            owners[group["params"][0]] |= window
    # torch.optim counts in floats, and this way can load what is saved here.
    return {name: arrays | {"step": arrays["step"].double()} for name, arrays in owners.items()}


def _is_unstepped(
    arrays: StateArrays, definition: Mapping[str, Any], group: Mapping[str, Any]
) -> bool:
    """A count of 0 is not enough, since the trainer can give a parameter state to start from."""
    if arrays["step"] or (
        definition["algorithm"] in ("sgd", "lars") and "momentum_buffer" in arrays
    ):
        return False
    value = group.get("initial_accumulator_value", 0)
    return all(
        (tensor == value).all()
        for array_name, tensor in arrays.items()
        if array_name not in ("step", "master") and tensor.is_floating_point()
    )


def _converted(saved: Mapping[str, Any], definition: Mapping[str, Any], step: int) -> StateArrays:
    """torch.optim keeps state arrays in the parameter's dtype, and its SGD does not count.

    Windows come from numd alone, and have dtypes of their own.
    """
    for array_name, value in saved.items():
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        if not dense and array_name != "step" and value is not None:
            raise ValueError(f"the state array {array_name!r} must be a dense tensor")
    count = saved.get("step", step)
    if count is None or count != int(count):
        raise ValueError(f"step must be a whole number, not {count!r}")
    widen = definition["algorithm"] in _FIRST_ARRAYS
    arrays = {
        array_name: value.float() if widen and value.is_floating_point() else value
        for array_name, value in saved.items()
        if array_name != "step" and value is not None
    }
    return arrays | {"step": torch.tensor(int(count), device="cpu")}


def _unstepped(
    member: Member, definition: Mapping[str, Any], group: Mapping[str, Any]
) -> StateArrays:
    arrays = {"step": torch.tensor(0)}
    if definition["algorithm"] not in _FIRST_ARRAYS:
        return arrays | empty_window(definition, member.shape.numel())
    for array_name, switch in _FIRST_ARRAYS[definition["algorithm"]].items():
        if not switch or group[switch]:
            arrays |= _filled(
                array_name, member, definition, group.get("initial_accumulator_value", 0)
            )
    return arrays


def _filled(
    array_name: str, member: Member, settings: Mapping[str, Any], value: float
) -> StateArrays:
    """The state array with `value` everywhere, and its scales if it has 8 bits."""
    count = member.shape.numel()
    if settings["state"] == "fp32" or count < settings["min_8bit_size"]:
        return {array_name: _full(member.shape, value, torch.float32)}
    scales = 1 if settings["state"] == "static8" else -(-count // _BLOCK_SIZE)
    return {
        array_name: _full(member.shape, _CODE_OF_ONE, torch.uint8),
        array_name + SCALES: _full((scales,), value, torch.float32),
    }


def _full(shape: tuple[int, ...], value: float, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device="cpu")
