"""Keeps a model's parameters and the daemon's buffers the same, through whatever befalls them."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import Changed, Error, NonFiniteGradient, StepMismatch, WorkersMissing
from .._optimizer import Optimizer, StepResult
from ._links import Gradients, Link
from ._members import Member, check_trainable
from ._ownership import Ownership


@dataclass
class _Attempt:
    """A step that ended in an exception, and that the daemon may have taken all the same."""

    number: int
    gradients: dict[Member, tuple[weakref.ref[Tensor], int]]
    versions: dict[Member, int]
    """Of the parameters, when it ended."""
    applied: bool | None = None

    def had(self, gradients: Gradients) -> bool:
        return gradients.keys() == self.gradients.keys() and all(
            grad() is gradients[member] and version == gradients[member]._version
            for member, (grad, version) in self.gradients.items()
        )


class Weights:
    """The members that the daemon holds. `connect` gives a link for parameters on some devices."""

    def __init__(
        self,
        connect: Callable[[set[torch.device]], Link],
        members: Sequence[Member],
        worker: int | None,
    ) -> None:
        self._connect = connect
        self._worker = worker
        self._devices = {member.param.device for member in members}
        self.link = connect(self._devices)
        self.ownership = Ownership()
        self.members: list[Member] = []
        self._params: list[Tensor] = []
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

    def step(self, remote: Optimizer, gradients: Gradients, **arguments: Any) -> StepResult | None:
        """None if this repeats a call that failed after the daemon had taken its step."""
        self.settle(remote)
        attempt, self._attempt = self._attempt, None
        if attempt and attempt.applied and attempt.had(gradients):
            return None
        moved = self._find_places() != self._places
        if moved or self.link.transport == "send":  # weights may be written ahead of the step
            current_step(remote)
        if moved:
            self.follow()
        number = remote.steps + 1
        # Another worker may have a gradient where this one has none.
        moving = gradients if self._worker is None else self.members
        try:
            result = self.link.step(
                remote, gradients, moving, step=number, worker=self._worker, **arguments
            )
        except Changed as cause:
            raise _started_anew(remote) from cause
        except (NonFiniteGradient, StepMismatch, WorkersMissing):  # these leave no doubt
            raise
        except BaseException:
            self._attempt = _Attempt(
                number,
                {member: (weakref.ref(grad), grad._version) for member, grad in gradients.items()},
                {member: member.param._version for member in moving},
            )
            with suppress(Error):  # settle tries again
                self.withdraw(remote)
            raise
        if not result.applied:
            raise StepMismatch(
                f"step {number} of {remote.name!r} had already been taken, so these gradients "
                "were not applied; is another trainer using that name?",
                details={"step": result.step},
            )
        return result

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
            self.link.adopt(
                member
                for member, now, before in places
                if now == before and member.param._version == attempt.versions.get(member)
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
        self._params = [member.param for member in members]
        self._places = self._find_places()
        self.ownership.record(self._params, mapped=self.link.transport == "map")

    def _find_places(self) -> list[tuple[int, bool]]:
        return [(param.data_ptr(), param.is_contiguous()) for param in self._params]


def current_step(remote: Optimizer) -> int:
    """The daemon's count. Raises Changed if the name has gone to another optimizer."""
    found = remote.describe()
    if found["id"] != remote.id:
        raise _started_anew(remote)
    return int(found["step"])


def _started_anew(remote: Optimizer) -> Changed:
    return Changed(
        f"another trainer has replaced the run {remote.name!r}, so this optimizer cannot go on; "
        "give each trainer a name of its own"
    )
