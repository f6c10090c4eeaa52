"""The link that sends weights and gradients over sockets."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._optimizer import Optimizer, StepResult
from ._links import Gradients, Link, MappedLink
from ._members import Member


class SentLink(Link):
    """Replicas are copies in host memory. Comparing with them shows what the trainer has written,
    even through .data, which no version counter records."""

    transport = "send"

    def __init__(self, client: Client, reason: str) -> None:
        super().__init__(reason)
        self._client = client

    def give(self, members: Sequence[Member]) -> None:
        for member in members:
            self._replicas[member] = self._upload(member)

    def offer(self, members: Sequence[Member], accept: Callable[[], None]) -> None:
        replicas = {member: self._upload(member) for member in members}
        accept()
        self._replicas |= replicas

    def fetch(self, members: Sequence[Member]) -> None:
        for member in members:
            self._replicas[member] = self._client.get(member.name, out=_blank_replica(member))

    def adopt(self, members: Iterable[Member]) -> None:
        for member in members:
            member.tensor.detach().copy_(self._replicas[member])

    def publish(self) -> None:
        self.give([member for member in self._replicas if self._was_written(member)])

    def step(
        self, remote: Optimizer, gradients: Gradients, moving: Collection[Member], **arguments: Any
    ) -> StepResult:
        self.publish()
        result = remote.step(
            {member.name: grad for member, grad in gradients.items()},
            into={member.name: self._replicas[member] for member in moving},
            **arguments,
        )
        self.adopt(moving)
        return result

    def relocate_gradients(self) -> None:
        """One place is as good as another."""

    def relocate_parameters(self) -> bool:
        return False

    def succeed(self, older: MappedLink, members: Sequence[Member]) -> None:
        self.fetch([member for member in members if not older.holds(member)])
        self.give([member for member in members if older.holds(member)])

    def _upload(self, member: Member) -> Tensor:
        replica = _blank_replica(member).copy_(member.tensor.detach())
        self._client.put(member.name, replica)
        return replica

    def _was_written(self, member: Member) -> bool:
        member.check_unchanged()
        bits = torch.int32 if member.dtype == torch.float32 else torch.int16  # NaN equals itself
        return not torch.equal(member.tensor.cpu().view(bits), self._replicas[member].view(bits))


def _blank_replica(member: Member) -> Tensor:
    return torch.empty(member.shape, dtype=member.dtype, device="cpu")
