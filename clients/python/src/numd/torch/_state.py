"""Converts between the daemon's state files and state as torch keeps it: slots by parameter."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _safetensors
from ._members import Member
from ._windows import empty_window, group_name, spans_groups, split_group

Slots = dict[str, Tensor]

_BLOCK_SIZE = 256
_CODE_OF_ONE = 255
_ADAM_SLOTS = {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"}
# What a parameter has before its first step: each slot, and the hyperparameter that calls for it.
_FIRST_SLOTS: dict[str, Mapping[str, str | None]] = {
    "sgd": {},
    "lars": {},
    "adam": _ADAM_SLOTS,
    "adamw": _ADAM_SLOTS,
    "lamb": _ADAM_SLOTS,
    "rmsprop": {"square_avg": None, "grad_avg": "centered", "momentum_buffer": "momentum"},
    "adagrad": {"sum": None},
    "lion": {"exp_avg": None},
    "ademamix": {"exp_avg": None, "exp_avg_sq": None, "exp_avg_slow": None},
}


def read_state(file: bytes) -> tuple[dict[str, Slots], int]:
    """The slots of each parameter that has been stepped, by buffer name; and the step."""
    tensors, metadata = _safetensors.loads(file, device="cpu")
    state: dict[str, Slots] = defaultdict(dict)
    for key, tensor in tensors.items():
        name, _, slot = key.rpartition(":")
        # torch.optim counts in floats, and this way can load what is saved here.
        state[name][slot] = tensor.double() if slot == "step" else tensor
    for index, group in enumerate(json.loads(metadata["definition"]).get("groups", ())):
        if window := state.pop(group_name(index), None):
            state[group["params"][0]] |= window
    return {name: slots for name, slots in state.items() if slots["step"]}, int(metadata["step"])


def write_state(
    definition: Mapping[str, Any],
    members: Mapping[str, Member],
    state: Mapping[str, Mapping[str, Any]],
    step: int,
) -> bytes:
    """A state file. A parameter that has nothing in `state` is as before its first step."""
    tensors: Slots = {}
    for index, group in enumerate(definition["groups"]):
        own = state
        if spans_groups(definition["algorithm"]):
            counts = {name: members[name].shape.numel() for name in group["params"]}
            window, own = split_group(definition, counts, state, step)
            tensors |= _named(group_name(index), _converted(window, definition, step))
        for name in group["params"]:
            member = members[name]
            saved = own.get(name) or _unstepped(member, definition, group)
            slots = _converted(saved, definition, step)
            if definition["master"] and member.dtype != torch.float32 and "master" not in slots:
                slots["master"] = member.param.detach().float()
            tensors |= _named(name, slots)
    metadata = {"format": 1, "definition": definition, "step": step, "block_size": _BLOCK_SIZE}
    return _safetensors.dumps(tensors, {key: json.dumps(value) for key, value in metadata.items()})


def _named(owner: str, slots: Slots) -> Slots:
    return {f"{owner}:{slot}": tensor for slot, tensor in slots.items()}


def _converted(saved: Mapping[str, Any], definition: Mapping[str, Any], step: int) -> Slots:
    """torch.optim keeps slots in the parameter's dtype, and its SGD does not count.

    Windows come from numd alone, and have dtypes of their own.
    """
    widen = definition["algorithm"] in _FIRST_SLOTS
    slots = {
        slot: value.float() if widen and value.is_floating_point() else value
        for slot, value in saved.items()
        if slot != "step" and value is not None
    }
    return slots | {"step": torch.tensor(int(saved.get("step", step)))}


def _unstepped(member: Member, definition: Mapping[str, Any], group: Mapping[str, Any]) -> Slots:
    count = member.shape.numel()
    slots = {"step": torch.tensor(0)}
    if definition["algorithm"] not in _FIRST_SLOTS:
        return slots | empty_window(definition, count)
    quantized = definition["state"] != "fp32" and count >= definition["min_8bit_size"]
    scales = 1 if definition["state"] == "static8" else -(-count // _BLOCK_SIZE)
    value = group.get("initial_accumulator_value", 0)
    for slot, switch in _FIRST_SLOTS[definition["algorithm"]].items():
        if switch and not group[switch]:
            continue
        if quantized:
            slots[slot] = _full(member.shape, _CODE_OF_ONE, torch.uint8)
            slots[f"{slot}.absmax"] = _full((scales,), value, torch.float32)
        else:
            slots[slot] = _full(member.shape, value, torch.float32)
    return slots


def _full(shape: tuple[int, ...], value: float, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device="cpu")
