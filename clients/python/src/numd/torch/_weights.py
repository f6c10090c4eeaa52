"""Keeps a model's parameters and the daemon's buffers the same, through whatever befalls them."""

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import Changed, Error, NonFiniteGradient, StepMismatch, WorkersMissing
from .._optimizer import Optimizer
from ._addresses import has_cuda_graph
from ._links import Gradients, Link, MappedLink
from ._members import Member, check_trainable
from ._outcomes import Outcomes
from ._ownership import Ownership

_NOWHERE = (0, False)


@dataclass
class _Attempt:
    """A step that ended in an exception, and that the daemon may have taken all the same."""

    number: int
    gradients: dict[Member, tuple[weakref.ref[Tensor], int]]
    """The `.grad` of each parameter that it had a gradient for, and that tensor's version."""
    versions: dict[Member, int]
    """Of the parameters, when it ended."""
    applied: bool | None = None

    @classmethod
    def of(cls, number: int, gradients: Gradients, moving: Collection[Member]) -> "_Attempt":
        return cls(
            number,
            {m: (weakref.ref(_grad_of(m)), _grad_of(m)._version) for m in gradients},
            {member: member.param._version for member in moving},
        )

    def had(self, gradients: Gradients) -> bool:
        return gradients.keys() == self.gradients.keys() and all(
            grad() is (now := _grad_of(member)) and version == now._version
            for member, (grad, version) in self.gradients.items()
        )


class Weights:
    """The members that the daemon holds. `connect` gives a link for parameters on some devices."""

    def __init__(
        self,
        connect: Callable[[set[torch.device]], Link],
        members: Sequence[Member],
        worker: int | None,
        outcomes: Outcomes,
    ) -> None:
        self._outcomes = outcomes
        self._connect = connect
        self._worker = worker
        self._devices = {member.param.device for member in members}
        self.link = connect(self._devices)
        self.ownership = Ownership()
        self.members: list[Member] = []
        self._places: list[tuple[int, bool]] = []
        self._attempt: _Attempt | None = None

    def add(self, members: Sequence[Member], *, from_daemon: bool) -> None:
        """Takes on more members, with the daemon's weights or else with their own."""
        check_trainable([*self.members, *members])
        self.follow(members)
        if from_daemon:
            self.link.fetch(members)
            self.link.adopt(members)
        else:
            self.link.give(members)
        self._hold([*self.members, *members])

    def offer(self, members: Sequence[Member], accept: Callable[[], None]) -> None:
        """Takes on more members with their own weights, as `Link.offer` does."""
        check_trainable([*self.members, *members])
        self.follow(members)
        self.link.offer(members, accept)
        self._hold([*self.members, *members])

    def adopt(self, members: Sequence[Member]) -> None:
        """Gives the parameters the replicas' values, which may also move them."""
        self.link.adopt(members)
        places = zip(self.members, self._find_places(), self._places, strict=True)
        adopted = set(members)
        self._places = [now if member in adopted else before for member, now, before in places]

    def follow(self, newcomers: Sequence[Member] = ()) -> None:
        """Catches up with parameters that were given other memory, as Module.to() does."""
        places = self._find_places()
        if places == self._places and not newcomers:
            return
        compared = zip(self.members, places, self._places, strict=True)
        moved = [member for member, now, before in compared if now != before]
        for member in moved:
            member.check_unchanged()
        devices = {member.param.device for member in [*self.members, *newcomers]}
        if devices == self._devices:
            self.link.give(moved)
            self._hold(self.members)
        else:
            self._relink(devices)

    def reattach(self) -> None:
        """Maps the memory of a cleanly restarted daemon. The old mapping stays valid."""
        older = self.link
        if not isinstance(older, MappedLink):
            return
        moved = [
            now != before for now, before in zip(self._find_places(), self._places, strict=True)
        ]
        link = self._connect(self._devices)
        link.succeed(older, self.members)
        self.link = link
        self._hold(self.members)
        # `follow` has yet to see those that had moved, and their old addresses can be used again.
        self._places = [_NOWHERE if m else at for m, at in zip(moved, self._places, strict=True)]

    def step(
        self, remote: Optimizer, gradients: Gradients, *, wait: bool, **arguments: Any
    ) -> None:
        """It does nothing if it repeats a call that failed after the daemon had taken its step."""
        self.settle(remote)
        attempt, self._attempt = self._attempt, None
        if attempt and attempt.applied and attempt.had(gradients):
            return
        moved = self._find_places() != self._places
        if moved or self.link.transport == "send":  # weights may be written ahead of the step
            current_step(remote)
        if moved:
            self.follow()
        number = remote.steps + 1
        # Another worker may have a gradient where this one has none.
        moving = gradients if self._worker is None else self.members
        try:
            self._take(remote, gradients, moving, wait, step=number, **arguments)
        except Changed as cause:
            raise _started_anew(remote) from cause
        except (NonFiniteGradient, StepMismatch, WorkersMissing):  # these leave no doubt
            raise
        except BaseException:
            self._attempt = _Attempt.of(number, gradients, moving)
            with suppress(Error):  # settle tries again
                self.withdraw(remote)
            raise
        if self.link.relocate_parameters():
            self._places = self._find_places()

    def _take(
        self,
        remote: Optimizer,
        gradients: Gradients,
        moving: Collection[Member],
        wait: bool,
        **arguments: Any,
    ) -> None:
        link, outcomes = self.link, self._outcomes
        may_queue = not (wait or outcomes.has_ended)
        if may_queue and isinstance(link, MappedLink) and (gate := link.gate(remote)):
            link.queue_step(gate, remote, gradients, **arguments)
            outcomes.expect(gate, remote)
            return
        result = link.step(remote, gradients, moving, worker=self._worker, **arguments)
        if not result.applied:
            raise StepMismatch(
                f"step {result.step} of {remote.name!r} had already been taken, so these gradients "
                "were not applied; is another trainer using that name?",
                details={"step": result.step},
            )
        outcomes.grad_norm = result.grad_norm

    def note_applied(self, gradients: Gradients) -> None:
        """The call that had these is about to raise an earlier step's error, and may be repeated.

        A CUDA graph writes new gradients that look like the old, so beside one a repeat is a step.
        """
        if not has_cuda_graph():
            self._attempt = replace(_Attempt.of(0, gradients, ()), applied=True)

    @property
    def in_doubt(self) -> bool:
        return self._attempt is not None and self._attempt.applied is None

    def settle(self, remote: Optimizer) -> None:
        """Asks what became of a failed step, and if it was taken, catches up with it."""
        attempt = self._attempt
        if attempt is None or attempt.applied is not None:
            return
        self.withdraw(remote)
        applied = current_step(remote) == attempt.number
        if applied:
            self.link.fetch(list(attempt.versions))
            places = zip(self.members, self._find_places(), self._places, strict=True)
            self.adopt(
                [
                    member
                    for member, now, before in places
                    if now == before and member.param._version == attempt.versions.get(member)
                ]
            )
            remote.steps = attempt.number
        attempt.applied = applied

    def withdraw(self, remote: Optimizer) -> None:
        """From here until this worker's next step, the daemon takes none.

        A step that it left waiting could otherwise be taken at any moment: while the model reads
        the weights, or with mapped gradients that are being written again.
        """
        if self._worker is not None:
            remote.withdraw(self._worker)

    def forget_attempt(self) -> None:
        self._attempt = None

    def _relink(self, devices: set[torch.device]) -> None:
        link = self._connect(devices)
        link.give(self.members)
        self.link, self._devices = link, devices
        self._hold(self.members)

    def _hold(self, members: list[Member]) -> None:
        self.members = members
        self._places = self._find_places()
        self.ownership.record((m.param for m in members), mapped=self.link.transport == "map")

    def _find_places(self) -> list[tuple[int, bool]]:
        tensors = [m.tensor if m.is_dtensor else m.param for m in self.members]  # once a step
        return [(tensor.data_ptr(), tensor.is_contiguous()) for tensor in tensors]


def _grad_of(member: Member) -> Tensor:
    return cast(Tensor, member.param.grad)


def current_step(remote: Optimizer) -> int:
    """The daemon's count. Raises Changed if the name has gone to another optimizer."""
    found = remote.describe()
    if found["id"] != remote.id:
        raise _started_anew(remote)
    return int(found["step"])


def _started_anew(remote: Optimizer) -> Changed:
    return Changed(
        f"another trainer has replaced the optimizer {remote.name!r}, so this one cannot go on; "
        "give each trainer a name of its own"
    )
