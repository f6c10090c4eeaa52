"""The two ways for weights and gradients to get between the trainer and the daemon."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._buffers import Buffer
from .._client import Client
from .._errors import Busy, Error, OutOfMemory, QuotaExceeded
from .._optimizer import Optimizer, StepResult
from ._addresses import is_bucket_view, movable
from ._gate import STREAM_WORDS, Gate
from ._gradients import GradientBuffer
from ._mapper import Mapper
from ._members import Member
from ._memory import alias
from ._options import Transport

Gradients = Mapping[Member, Tensor]

_log = logging.getLogger("numd")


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
        self._grads: dict[Member, GradientBuffer] = {}
        self._copied: set[Member] = set()
        self._gate: Gate | None = None
        self._may_have_gate = mapper.device.type in STREAM_WORDS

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
                self._replicas.pop(member, None)
                self._grads.pop(member, None)
            raise

    def fetch(self, members: Sequence[Member]) -> None:
        for member in (member for member in members if member not in self._replicas):
            dtype, shape = member.dtype, member.shape
            gradient = self._mapper.map(member.grad_name, dtype, shape)
            self._grads[member] = GradientBuffer(member, gradient)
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
        with self._stepping(gradients, moving) as prepare:
            prepare()
            self._finish_device_work()
            return remote.step(self._listed(gradients), **arguments)

    def gate(self, remote: Optimizer) -> Gate | None:
        """The gate for `queue_step`, or None if steps must wait."""
        if self._may_have_gate and (self._gate is None or self._gate.closed):
            self._gate = None
            try:
                self._gate = Gate(remote, self._mapper.device)
            except ConnectionError:
                raise
            except (OSError, Busy, OutOfMemory, QuotaExceeded) as obstacle:
                self._may_have_gate = False
                # A handler may keep the record, and an exception in it would keep the optimizer.
                reason = str(obstacle)
                _log.warning("each step of %r will wait for the GPU: %s", remote.name, reason)
        return self._gate

    def queue_step(
        self, gate: Gate, remote: Optimizer, gradients: Gradients, **arguments: Any
    ) -> None:
        """As `step`, but in the order of the current stream. The gate gets the outcome."""
        body = {key: each for key, each in arguments.items() if each is not None}
        if (listed := self._listed(gradients)) is not None:
            body["grads"] = {key: {"buffer": each.name} for key, each in listed.items()}
        with self._stepping(gradients, gradients) as prepare:
            gate.queue(remote, body, prepare)

    def take_in(self, member: Member, grad: Tensor) -> Tensor | None:
        """A copy of a new gradient in the daemon's memory, if that can be the parameter's .grad."""
        fits = member in self._grads and self.holds(member)
        return self._grads[member].take_in(grad) if fits else None

    def relocate_gradients(self) -> None:
        for member, buffer in self._grads.items():
            grad = member.param.grad
            if grad is None or grad.is_sparse or member in self._copied or buffer.is_lent:
                continue
            if is_bucket_view(grad):  # DDP would only move it back.
                continue
            if grad.dtype == member.dtype and self.holds(member):
                member.param.grad = buffer.lend()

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
            member.param.data = alias(self._replicas[member])
        self._copied.difference_update(members)
        self._copied.update(member for member in elsewhere if member not in moving)

    def _copy_in(self, members: Iterable[Member]) -> None:
        _copy_all((self._replicas[member], member.tensor.detach()) for member in members)

    def _copy_out(self, members: Iterable[Member]) -> None:
        _copy_all((m.tensor.detach(), self._replicas[m]) for m in members if m in self._copied)

    def _listed(self, gradients: Gradients) -> dict[str, Buffer] | None:
        """Without a list, the daemon would also use what a skipped parameter's buffer last held."""
        if len(gradients) == len(self._replicas):
            return None
        return {member.name: self._grads[member].reference for member in gradients}

    @contextmanager
    def _stepping(
        self, gradients: Gradients, moving: Collection[Member]
    ) -> Iterator[Callable[[], None]]:
        """Gives a function that queues the copies before a step, and then queues those after it."""
        displaced: list[tuple[Tensor, Tensor]] = []

        def prepare() -> None:
            displaced.extend(self._gather(gradients))
            torch.autograd.graph.increment_version([member.param for member in moving])
            self._copy_in(self._copied)

        try:
            yield prepare
        except Error as error:
            if error.status:  # Without a reply, the daemon may still be reading the gradients.
                _copy_all(displaced)
            raise
        _copy_all(displaced)
        self._copy_out(moving if self._copied else ())

    def _gather(self, gradients: Gradients) -> list[tuple[Tensor, Tensor]]:
        """Gradients stay where they are: a CUDA graph or DDP may go on writing to that address.

        A buffer may be lent to a tensor that is not its gradient, such as an earlier one that the
        trainer has kept. This gives each such buffer's memory, with what must be put back there.
        """
        pairs = ((self._grads[member], grad) for member, grad in gradients.items())
        outside = [(buffer, grad) for buffer, grad in pairs if not buffer.holds(grad)]
        displaced = [(each.memory, each.memory.clone()) for each, _ in outside if each.is_lent]
        if overwritten := {memory.data_ptr() for memory, _ in displaced}:
            outside = [
                (each, grad.clone() if grad.untyped_storage().data_ptr() in overwritten else grad)
                for each, grad in outside
            ]
        _copy_all((buffer.memory, grad) for buffer, grad in outside)
        return displaced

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
