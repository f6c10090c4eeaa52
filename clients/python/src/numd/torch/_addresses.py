"""Tells whether anything but the parameter itself knows the address of a parameter's memory.

Such a parameter must not be moved, or the view, alias or CUDA graph would be left with old weights.
"""

import functools
import gc
import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._members import Member


def movable(members: Iterable[Member]) -> set[Member]:
    """Those that can be moved onto a row-major replica. FSDP2 keeps its own view of each shard."""
    fitting = [m for m in members if not m.is_dtensor and m.param.is_contiguous()]
    free = set(map(id, can_move([member.param for member in fitting])))
    return {member for member in fitting if id(member.param) in free}


def can_move(params: Sequence[Tensor]) -> list[Tensor]:
    if any(param.is_cuda for param in params) and has_cuda_graph():
        return []
    return [param for param in params if not is_aliased(param)]


def is_aliased(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage` itself


def has_cuda_graph() -> bool:
    """A graph does not tell which addresses it has captured, so any live one counts."""
    kinds = [torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__()]
    return _has_instance(sum(map(sys.getrefcount, kinds)))


@functools.lru_cache(maxsize=1)
def _has_instance(_references: int) -> bool:
    """The search walks every object, so it is repeated only if the classes' references change."""
    kinds = [torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__()]
    return any(type(each) in kinds for each in gc.get_referrers(*kinds))


def is_bucket_view(grad: Tensor | None) -> bool:
    """Whether a gradient is a view of a buffer of torch's, such as one of DDP's buckets.

    One in the daemon's memory is a view too, but of a storage that torch cannot resize.
    """
    return grad is not None and grad._is_view() and grad.untyped_storage().resizable()
