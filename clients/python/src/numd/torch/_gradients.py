"""Lets autograd's gradients lie in the daemon's memory, so that they are not held twice."""

import weakref
from bisect import bisect
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._buffers import Buffer
from .._tensors import dtype_name
from ._addresses import is_aliased
from ._members import Member
from ._memory import alias

# A hook costs the host as much as copying tens of megabytes costs the card, so the smallest
# gradients get none. Together they may have the larger of these sizes, the second of which is
# under 3% of the weights, the gradients and AdamW's state.
_UNHOOKED_BYTES = 16 << 20
_UNHOOKED_SHARE = 0.1


class GradientBuffer:
    """Where the daemon reads one parameter's gradient. One tensor at a time is lent that memory."""

    def __init__(self, member: Member, memory: Tensor) -> None:
        self.memory = memory
        self.reference = Buffer(member.grad_name, dtype_name(member.dtype), tuple(member.shape))
        self._address = memory.data_ptr()
        self._loan: Tensor | None = None

    def holds(self, grad: Tensor) -> bool:
        return grad.data_ptr() == self._address and grad.is_contiguous()

    @property
    def is_lent(self) -> bool:
        """Whether any tensor of the trainer's is on it, be that the .grad or one that was kept."""
        return self._loan is not None and self.holds(self._loan) and is_aliased(self._loan)

    def lend(self) -> Tensor:
        if self._loan is None or not self.holds(self._loan):
            self._loan = alias(self.memory).data
        return self._loan.data  # which unlike detach() gives no view, and a version of its own

    def take_in(self, grad: Tensor) -> Tensor | None:
        """Gives a copy of the gradient that lies here, or None if there can be none."""
        memory = self.memory
        is_plain = type(grad) is Tensor and torch._C._has_storage(grad) and not grad.requires_grad
        if not is_plain or (grad.dtype, grad.shape) != (memory.dtype, memory.shape) or self.is_lent:
            return None
        # A graph would go on writing here after the loan has ended.
        if memory.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        memory.copy_(grad)
        return self.lend()


Receiver = Callable[[Member, Tensor], Tensor | None]


class GradientHooks:
    """Offers `receive` each large gradient that is about to become a .grad.

    A hook only exchanges a tensor for an equal one, before autograd accumulates it. So whatever
    comes after, such as DDP or a hook of the user's, sees the .grad that stays. The hooks keep
    nothing alive, and go with this object.
    """

    def __init__(self, receive: Receiver) -> None:
        self._receive = weakref.WeakMethod(receive)
        self._handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles).atexit = False

    def watch(self, members: Iterable[Member]) -> None:
        trained = [m for m in members if m.param.requires_grad and not m.is_dtensor]
        for member in _largest(trained):
            param = member.param
            if id(param) not in self._handles:
                hook = partial(_offer, self._receive, weakref.ref(member))
                hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
                self._handles[id(param)] = param.register_hook(hook)  # type: ignore[no-untyped-call]


def _largest(members: Iterable[Member]) -> list[Member]:
    ascending = sorted(members, key=lambda member: member.param.nbytes)
    sums = list(accumulate((member.param.nbytes for member in ascending), initial=0))
    return ascending[bisect(sums, max(_UNHOOKED_BYTES, _UNHOOKED_SHARE * sums[-1])) - 1 :]


def _offer(
    receiver: Callable[[], Receiver | None], whose: Callable[[], Member | None], grad: Tensor | None
) -> Tensor | None:
    if grad is None or torch.compiler.is_compiling():
        return None
    receive, member = receiver(), whose()
    return receive(member, grad) if receive and member and member.param.grad is None else None


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
