"""Gives each parameter the name of its buffer, and tells whether numd holds the same model."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._buffers import Buffer
from .._tensors import Spec, spec_of

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LONGEST_NAME = 255
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter, with the dtype and shape that its `tensor` had when the optimizer got it."""

    param: Tensor
    name: str
    group: int
    position: int
    dtype: torch.dtype
    shape: torch.Size
    grad_suffix: str = ".grad"
    is_dtensor: bool = False
    spread: tuple[Any, ...] = ()
    """The process groups of the mesh dimensions over which it is sharded."""
    stand_in: Tensor | None = None
    """One element in place of an empty shard, so that every rank keeps the same counts and keys."""

    @property
    def tensor(self) -> Tensor:
        """What the daemon holds of it. FSDP2 may replace a shard, so it is never kept."""
        if not self.is_dtensor:
            return self.param
        return _shard_of(self.param) if self.stand_in is None else self.stand_in

    @property
    def grad_name(self) -> str:
        return self.name + self.grad_suffix

    def check_unchanged(self) -> None:
        if (self.param.dtype, self.tensor.shape) != (self.dtype, self.shape):
            raise RuntimeError(
                f"{self.name} was {self.dtype} {list(self.shape)} and has become "
                f"{self.param.dtype} {list(self.tensor.shape)}; convert the model first, "
                "and then make a new optimizer, with resume=False if it has a name"
            )


def members_of(groups: Sequence[Mapping[str, Any]], prefix: str, suffix: str = "") -> list[Member]:
    """Each parameter that has elements, once. It goes by its own name, or else by its position.

    `suffix` ends the names of the gradients.
    """
    members: dict[int, Member] = {}
    labels: set[str] = set()
    position = 0
    for index, group in enumerate(groups):
        positions = range(position, position + len(group["params"]))
        position = positions.stop
        names = group.get("param_names") or map(str, positions)
        for param, name, place in zip(group["params"], names, positions, strict=True):
            if param.numel() and id(param) not in members:
                label = f"{name}#{place}" if name in labels else name
                labels.add(label)
                member = Member(
                    param, prefix + label, index, place, param.dtype, param.shape, f".grad{suffix}"
                )
                members[id(param)] = _as_shard(member) if is_dtensor(param) else member
    return list(members.values())


def is_dtensor(value: object) -> bool:
    """Importing DTensor takes a second, and a script that has one has done so already."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(value, kind)


def _shard_of(param: Any) -> Tensor:
    return param._local_tensor  # type: ignore[no-any-return]


def _as_shard(member: Member) -> Member:
    param: Any = member.param
    if any(placement.is_partial() for placement in param.placements):
        raise TypeError(f"{member.name} is a partial sum; numd trains shards and replicas")
    dimensions = [i for i, placement in enumerate(param.placements) if not placement.is_replicate()]
    shard = _shard_of(param).detach()
    stand_in = None if shard.numel() else shard.new_zeros(1)
    return replace(
        member,
        shape=(shard if stand_in is None else stand_in).shape,
        is_dtensor=True,
        spread=tuple(map(param.device_mesh.get_group, dimensions)),
        stand_in=stand_in,
    )


def grouping(members: Iterable[Member]) -> dict[int, list[str]]:
    """Their names by group, all in the script's order, whenever each came in."""
    names: dict[int, list[str]] = {}
    for member in sorted(members, key=lambda member: member.position):
        names.setdefault(member.group, []).append(member.name)
    return names


def check_trainable(members: Iterable[Member]) -> None:
    owners: dict[int, Member] = {}
    for member in members:
        _check_name(member)
        param = member.tensor
        if param.dtype not in _DTYPES:
            raise TypeError(
                f"{member.name} is {param.dtype}; numd trains float32, float16 and bfloat16"
            )
        if param.is_meta or param.layout != torch.strided or type(param.detach()) is not Tensor:
            raise TypeError(f"{member.name} is not a dense tensor with memory of its own")
        owner = owners.setdefault(param.data_ptr(), member)
        if owner is not member:
            raise ValueError(
                f"{owner.name} and {member.name} are two parameters on the same memory; "
                "tie weights by giving both modules the same Parameter"
            )


def _check_name(member: Member) -> None:
    """The daemon's rule, which it could apply only once the old optimizer had been discarded."""
    if len(member.grad_name.encode()) > _LONGEST_NAME:
        fault = f'with "{member.grad_suffix}" it has more than {_LONGEST_NAME} bytes'
    elif _CONTROL_CHARACTER.search(member.name):
        fault = "it has a control character"
    elif {"", ".", ".."}.intersection(member.name.split("/")):
        fault = 'a part between slashes is empty, "." or ".."'
    else:
        return
    raise ValueError(f"{member.name!r} cannot name a buffer: {fault}; rename the parameter")


def difference(
    members: Sequence[Member], groups: Sequence[Sequence[str]], buffers: Iterable[Buffer]
) -> str | None:
    """How the model differs from the one that numd has in `groups`, or None if it does not.

    The model may lack numd's last groups, since add_param_group can still bring them.
    """
    ours = {member.name: member for member in members}
    specs = {buffer.name: Spec(buffer.dtype, buffer.shape) for buffer in buffers}
    reached = max((i for i, names in enumerate(groups) if ours.keys() & names), default=0)
    for name in (name for names in groups[: reached + 1] for name in names):
        if name not in ours:
            return f"numd has {name}, which this model lacks"
        if (spec := spec_of(ours[name].tensor)) != specs[name]:
            return f"{name} is {specs[name]} in numd, and {spec} in this model"
    return None
