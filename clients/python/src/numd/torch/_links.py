"""The two ways for weights and gradients to get between the trainer and the daemon."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from .._buffers import Buffer
from .._client import Client
from .._optimizer import Optimizer, StepResult
from .._tensors import dtype_name
from ._addresses import is_bucket_view, movable
from ._mapper import Mapper
from ._members import Member
from ._options import Transport

Gradients = Mapping[Member, Tensor]


class Link(ABC):
    """Each member has a replica: a row-major tensor of this process with the daemon's weights."""

    transport: Transport

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self._replicas: dict[Member, Tensor] = {}

    @abstractmethod
    def give(self, members: Sequence[Member]) -> None:
        """Sets the daemon's weights to the parameters' values."""

    @abstractmethod
    def offer(self, members: Sequence[Member], accept: Callable[[], None]) -> None:
        """As `give`, for new members. It calls `accept` once the daemon has their buffers.

        After a failure the link does not have them, and their buffers are the caller's to delete.
        """

    @abstractmethod
    def fetch(self, members: Sequence[Member]) -> None:
        """Brings the replicas up to date."""

    @abstractmethod
    def adopt(self, members: Iterable[Member]) -> None:
        """Sets the parameters to their replicas' values."""

    @abstractmethod
    def publish(self) -> None:
        """Lets the daemon see whatever the trainer has written into the parameters."""

    @abstractmethod
    def step(
        self, remote: Optimizer, gradients: Gradients, moving: Collection[Member], **arguments: Any
    ) -> StepResult:
        """Publishes, steps, and leaves the new weights in the parameters, of which only `moving`
        can have any."""

    @abstractmethod
    def relocate_gradients(self) -> None:
        """Moves each .grad to where a step costs least. Its values are lost."""

    @abstractmethod
    def relocate_parameters(self) -> bool:
        """Just after a step, moves those whose aliases have gone. Says whether it moved any."""

    @abstractmethod
    def succeed(self, older: "MappedLink", members: Sequence[Member]) -> None:
        """Takes these members over from a link to a daemon that has stopped cleanly.

        A parameter on the older link's memory has that daemon's last step and all that the trainer
        has written since. Any other may lack the last step, so the daemon's weights are kept.
        """


class MappedLink(Link):
    """Replicas are the daemon's own memory, and a row-major parameter is moved onto its replica.

    One that has another layout, or whose address something else holds, stays where it is, and is
    copied to and from its replica around each step. So buffers and saved state mean the same
    whatever the layout of the model that reads them.
    """

    transport = "map"

    def __init__(self, client: Client, mapper: Mapper) -> None:
        super().__init__(f"numd shares this process's memory on {mapper.device}")
        self._client = client
        self._mapper = mapper
        self._grads: dict[Member, Tensor] = {}
        self._references: dict[Member, Buffer] = {}
        self._copied: set[Member] = set()

    def give(self, members: Sequence[Member]) -> None:
        self.fetch(members)
        # A parameter may have become a view of a replica: its own transposed, or another's.
        shared = {replica.data_ptr() for replica in self._replicas.values()}
        for member in members:
            if member.tensor.untyped_storage().data_ptr() in shared and not self.holds(member):
                member.param.data = member.param.detach().clone()
        self._copy_in([member for member in members if not self.holds(member)])
        self._place(members)
        self._finish_device_work()

    def offer(self, members: Sequence[Member], accept: Callable[[], None]) -> None:
        # The weights are uploaded, because the daemon cannot reuse memory that has been mapped.
        for member in members:
            self._client.put(member.name, member.tensor.detach(), mappable=True)
            self._client.zeros(member.grad_name, member.shape, member.dtype, mappable=True)
        accept()
        try:
            self.give(members)
        except BaseException:
            for member in members:
                self._copied.discard(member)
                for table in (self._replicas, self._grads, self._references):
                    table.pop(member, None)
            raise

    def fetch(self, members: Sequence[Member]) -> None:
        for member in (member for member in members if member not in self._replicas):
            dtype, shape = member.dtype, member.shape
            self._grads[member] = self._mapper.map(member.grad_name, dtype, shape)
            self._references[member] = Buffer(member.grad_name, dtype_name(dtype), tuple(shape))
            self._replicas[member] = self._mapper.map(member.name, dtype, shape)

    def adopt(self, members: Iterable[Member]) -> None:
        members = list(members)
        self._place(members)
        self._copy_out(members)

    def publish(self) -> None:
        self._copy_in(self._copied)
        self._finish_device_work()

    def step(
        self, remote: Optimizer, gradients: Gradients, moving: Collection[Member], **arguments: Any
    ) -> StepResult:
        self._gather(gradients)
        # Without a list, the daemon would also use what a skipped parameter's buffer last held.
        everyone = len(gradients) == len(self._replicas)
        listed = None if everyone else {m.name: self._references[m] for m in gradients}
        torch.autograd.graph.increment_version([member.param for member in moving])
        self.publish()
        result = remote.step(listed, **arguments)
        self._copy_out(moving if self._copied else ())
        return result

    def relocate_gradients(self) -> None:
        for member, replica in self._replicas.items():
            param, home = member.param, self._grads[member]
            if member in self._copied or param.grad is None or param.grad.is_sparse:
                continue
            if is_bucket_view(param.grad):  # DDP would only move it back.
                continue
            stray = param.grad.dtype == home.dtype and param.grad.data_ptr() != home.data_ptr()
            if stray and param.data_ptr() == replica.data_ptr():
                param.grad = _alias(home)

    def relocate_parameters(self) -> bool:
        freed = list(movable(self._copied))
        self._place(freed)
        return bool(freed)

    def succeed(self, older: "MappedLink", members: Sequence[Member]) -> None:
        self.fetch(members)
        self._copied.update(members)
        self.give([member for member in members if older.holds(member)])

    def holds(self, member: Member) -> bool:
        """Whether the parameter lies on its replica."""
        tensor = member.tensor
        return tensor.data_ptr() == self._replicas[member].data_ptr() and tensor.is_contiguous()

    def _place(self, members: Sequence[Member]) -> None:
        """Moves each parameter onto its replica if it can be, and notes which ones are not."""
        elsewhere = [member for member in members if not self.holds(member)]
        moving = movable(elsewhere)
        for member in moving:
            member.param.data = _alias(self._replicas[member])
        self._copied.difference_update(members)
        self._copied.update(member for member in elsewhere if member not in moving)

    def _copy_in(self, members: Iterable[Member]) -> None:
        _copy_all((self._replicas[member], member.tensor.detach()) for member in members)

    def _copy_out(self, members: Iterable[Member]) -> None:
        _copy_all((m.tensor.detach(), self._replicas[m]) for m in members if m in self._copied)

    def _gather(self, gradients: Gradients) -> None:
        """Gradients stay where they are: a CUDA graph or DDP may go on writing to that address."""
        pairs = ((self._grads[member], grad) for member, grad in gradients.items())
        _copy_all((home, grad) for home, grad in pairs if home.data_ptr() != grad.data_ptr())

    def _finish_device_work(self) -> None:
        if self._mapper.device.type == "cuda":
            torch.cuda.synchronize(self._mapper.device)


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair to the first, in batches that torch can fuse."""
    batches: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for destination, source in pairs:
        row_major = destination.is_contiguous() and source.is_contiguous()
        destinations, sources = batches[destination.dtype, source.dtype, row_major]
        destinations.append(destination)
        sources.append(source)
    for destinations, sources in batches.values():
        torch._foreach_copy_(destinations, sources)


def _alias(tensor: Tensor) -> Tensor:
    """The same memory under another storage, for the trainer to have.

    share_memory_() moves a storage with every tensor on it, and ours must stay with the daemon.
    """
    return from_dlpack(to_dlpack(tensor.view(-1))).view(tensor.shape)
