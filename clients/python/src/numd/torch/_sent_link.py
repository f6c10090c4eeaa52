"""The link that sends weights and gradients over sockets."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._optimizer import Optimizer, StepResult
from .._upload import Temporaries
from . import _buckets
from ._links import Gradients, Link, MappedLink
from ._members import Member
from ._replicas import Comparison, blank_replicas


class SentLink(Link):
    """Replicas are copies in host memory. Comparing with them shows what the trainer has written,
    even through .data, which no version counter records."""

    transport = "send"

    def __init__(self, client: Client, reason: str) -> None:
        super().__init__(reason)
        self._client = client
        self._unsent: set[Member] = set()
        """Members whose upload has failed, so that their replicas may not be the daemon's."""

    def give(self, members: Sequence[Member]) -> None:
        for member, replica in self._replicas_for(members).items():
            self._upload(member, replica)
            self._replicas[member] = replica

    def offer(self, members: Sequence[Member], accept: Callable[[], None]) -> None:
        replicas = blank_replicas(members)
        for member, replica in replicas.items():
            self._upload(member, replica)
        accept()
        self._replicas |= replicas

    def fetch(self, members: Sequence[Member]) -> None:
        for member, replica in self._replicas_for(members).items():
            self._replicas[member] = self._client.get(member.name, out=replica)
            self._unsent.discard(member)

    def adopt(self, members: Iterable[Member]) -> None:
        pairs = {member.tensor.detach(): self._replicas[member] for member in members}
        if not pairs:
            return
        # Python raises an interrupt between calls, so one call cannot leave half of a step.
        torch._foreach_copy_(list(pairs), list(pairs.values()), non_blocking=True)
        for device in _buckets.cards_of(pairs):
            torch.cuda.current_stream(device).synchronize()

    def publish(self) -> None:
        self._give_written(Comparison(self._replicas))

    def step(
        self, remote: Optimizer, gradients: Gradients, moving: Collection[Member], **arguments: Any
    ) -> StepResult:
        transport = self._client._transport
        comparison = Comparison(self._replicas)
        with Temporaries(transport) as temporaries:
            named = {member.name: grad for member, grad in gradients.items()}
            grads = _buckets.upload(transport, temporaries, named)
            self._give_written(comparison)
            into = {member.name: self._replicas[member] for member in moving}
            result = remote.step(grads, into=into, **arguments)
            # The model gets no weight until all have come, in case the daemon dies meanwhile.
            self.adopt(moving)
        return result

    def relocate_gradients(self) -> None:
        """One place is as good as another."""

    def relocate_parameters(self) -> bool:
        return False

    def succeed(self, older: MappedLink, members: Sequence[Member]) -> None:
        self.fetch([member for member in members if not older.holds(member)])
        self.give([member for member in members if older.holds(member)])

    def _replicas_for(self, members: Sequence[Member]) -> dict[Member, Tensor]:
        known = {member: self._replicas[member] for member in members if member in self._replicas}
        return known | blank_replicas([member for member in members if member not in known])

    def _upload(self, member: Member, replica: Tensor) -> None:
        self._unsent.add(member)
        self._client.put(member.name, replica.copy_(member.tensor.detach()))
        self._unsent.discard(member)

    def _give_written(self, comparison: Comparison) -> None:
        written = self._unsent.union(comparison.written())
        self.give([member for member in self._replicas if member in written])
