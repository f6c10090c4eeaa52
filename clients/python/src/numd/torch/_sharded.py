"""DTensor parameters, as FSDP2 makes them. The daemon holds and steps only this rank's shards.

Ranks that hold the same shard are taken to have the same gradient for it, and so are all the ranks
for a plain parameter.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch import Tensor

from ._links import Gradients
from ._members import Member, is_dtensor

_CLIP_EPSILON = 1e-6  # as in clip_grad_norm_


class Verdict(NamedTuple):
    """What all the ranks' gradients come to. `overflowed` is any rank's GradScaler's finding."""

    norm: float
    overflowed: bool


def check_shardable(
    members: Iterable[Member],
    settings: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    workers: int,
) -> None:
    """Refuses whatever needs a whole tensor."""
    for member in {member.group: member for member in members if member.spread}.values():
        group = groups[member.group]
        if workers > 1:
            cause, remedy = "workers", "give each rank an optimizer of its own"
        elif "m" in settings:
            cause, remedy = settings["algorithm"], "use an algorithm without a window"
        elif settings["state"] == "static8":
            cause, remedy = "state='static8'", "use 'blockwise8' or 'fp32'"
        elif group["max_unorm"]:
            cause, remedy = f"max_unorm={group['max_unorm']}", "set it to 0"
        elif group["percentile_clipping"] != 100:
            cause, remedy = "percentile_clipping", "leave it at 100, and use clip_norm"
        else:
            continue
        raise ValueError(
            f"{member.name} is sharded, and {cause} would need the whole tensor; {remedy}"
        )


def local_gradients(gradients: Gradients) -> Gradients:
    return {member: _local_gradient(member, grad) for member, grad in gradients.items()}


def own_parts(gradients: Mapping[Member, Any]) -> list[Tensor]:
    """The memory that this rank has of each gradient, however that is distributed."""
    return [grad.to_local() if member.is_dtensor else grad for member, grad in gradients.items()]


def _local_gradient(member: Member, grad: Any) -> Tensor:
    param: Any = member.param
    if member.is_dtensor and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)  # Tensor parallelism leaves sums.
    if member.stand_in is not None:
        return torch.zeros_like(member.stand_in)
    local = grad.to_local() if member.is_dtensor else grad
    return local.wait() if hasattr(local, "wait") else local  # type: ignore[no-any-return]


def agree(members: Sequence[Member], gradients: Gradients, overflowed: bool) -> Verdict:
    """The collectives depend on the members alone, so a rank may lack any of the gradients."""
    shards: dict[tuple[Any, ...], list[Tensor]] = {(): []}
    for member in members:
        grads = shards.setdefault(member.spread, [])
        if member in gradients:
            grads.append(gradients[member])
    param: Any = next(member.param for member in members if member.spread)
    device = param.device_mesh.device_type
    whole = _sum_of_squares(shards.pop(()), device)
    flag = torch.full_like(whole, overflowed)
    total = torch.stack([whole, flag])
    for spread, grads in shards.items():
        # The product is NaN unless the total is finite, and so tells the other ranks of that.
        part = torch.stack([_sum_of_squares(grads, device) + 0 * total[0], total[1]])
        for group in spread:
            torch.distributed.all_reduce(part, group=group)
        total += part
    squares, overflows = total.tolist()
    return Verdict(math.sqrt(squares), overflows > 0)


def _sum_of_squares(grads: Iterable[Tensor], device: str) -> Tensor:
    batches: dict[object, list[Tensor]] = defaultdict(list)
    for grad in grads:
        batches[grad.device, grad.dtype].append(grad)
    total = torch.zeros((), dtype=torch.float64, device=device)
    for batch in batches.values():
        norms = torch._foreach_norm(batch, 2, dtype=torch.float64)
        total += torch.stack(norms).square().sum().to(device)
    return total


def clipping_factor(norm: float, clip_norm: float | None) -> float:
    if clip_norm is not None and not clip_norm >= 0:
        raise ValueError(f"clip_norm must be positive, or None, not {clip_norm}")
    return min(clip_norm / (norm + _CLIP_EPSILON), 1.0) if clip_norm else 1.0


def as_dtensors(
    member: Member, arrays: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> dict[str, Tensor]:
    """A parameter's state arrays for a state_dict, in which a plain tensor is a whole one."""
    if not member.is_dtensor:
        return dict(arrays)
    if settings["state"] != "fp32" and member.spread:
        raise ValueError(
            f"{member.name} is sharded, and each shard's 8-bit state has blocks of its own, which "
            "a state_dict cannot express; save it with numd.torch.Run, or use state='fp32'"
        )
    if not member.spread and (settings["state"] != "fp32" or "m" in settings):
        return dict(arrays)
    param: Any = member.param
    layout = {"shape": param.shape, "stride": torch.empty(param.shape, device="meta").stride()}
    wrapped = dict(arrays)
    for array_name, local in arrays.items():
        if array_name not in ("step", "grad_norm_history"):
            if member.stand_in is not None:
                local = local.new_empty(param._local_tensor.shape)
            wrapped[array_name] = torch.distributed.tensor.DTensor.from_local(
                local, param.device_mesh, param.placements, **layout
            )
    return wrapped


def as_shards(member: Member, arrays: Mapping[str, Any], *, whole: bool) -> dict[str, Any]:
    """Undoes `as_dtensors`. `whole` says that a plain tensor is not this rank's shard."""
    param: Any = member.param
    shards = dict(arrays)
    for array_name, value in arrays.items():
        if is_dtensor(value):
            fits = member.is_dtensor and (
                (value.device_mesh, value.placements, value.shape)
                == (param.device_mesh, param.placements, param.shape)
            )
            local = value.to_local()
            shards[array_name] = local if member.stand_in is None else local.new_zeros(1)
        else:
            fits = not (whole and member.spread) or value is None or array_name in ("step", "numd")
        if not fits:
            raise ValueError(
                f"the saved {array_name} of {member.name} is not sharded as that parameter is; "
                "load it with torch.distributed.checkpoint, which reshards it"
            )
    return shards
