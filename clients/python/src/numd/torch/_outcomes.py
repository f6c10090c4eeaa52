"""What became of an optimizer's steps, of which the latest may not have ended."""

import logging
import os
from collections import deque

from .._errors import ConnectionFailed, Error, NonFiniteGradient
from .._optimizer import Optimizer
from ._gate import Gate

_log = logging.getLogger("numd")


class Outcomes:
    """Keeps each late error until it has been raised, or else logs it at the end.

    It holds no parameter, so it can outlive its optimizer for that moment.
    """

    def __init__(self, label: str) -> None:
        self.grad_norm: float | None = None
        self.has_ended = False
        """Whether it is too late to queue a step, since nobody would ask what became of it."""
        self._label = label
        self._process = os.getpid()
        self._queued: tuple[Gate, Optimizer] | None = None
        self._unraised: deque[Error] = deque()
        self._logged: Error | None = None

    @property
    def has_error(self) -> bool:
        return bool(self._unraised)

    def expect(self, gate: Gate, remote: Optimizer) -> None:
        self._queued = gate, remote

    def settle(self) -> None:
        """Waits for the step that is queued, if any. It keeps that step's error for later."""
        if not self._queued or self._process != os.getpid():
            return
        gate, remote = self._queued
        gate.wait()
        try:
            reply = gate.reply()
        except Error as error:
            number = remote.steps + 1
            details = {**error.details, "step": number}
            late = type(error)(f"step {number} of {remote.name!r}: {error}", error.status, details)
            late.code = error.code
            self._unraised.append(late)
        else:
            remote.steps = reply["step"]
            self.grad_norm = float(reply["grad_norm"]) if "grad_norm" in reply else None
        self._queued = None

    def report(self) -> None:
        """Settles, and then raises the oldest error."""
        self.settle()
        self.raise_oldest()

    def raise_oldest(self) -> None:
        if self._unraised:
            raise self._unraised.popleft()

    def report_failure(self) -> None:
        """As `report`, but it passes over a skipped step, since training can go on from that."""
        self.settle()
        if self._unraised and not isinstance(self._unraised[-1], NonFiniteGradient):
            raise self._unraised.pop()

    def log(self) -> None:
        """For when the process may end before the errors are raised."""
        if self._unraised and self._logged is not self._unraised[-1]:
            self._logged = self._unraised[-1]
            for error in self._unraised:
                _log.error("%s: %s: %s", self._label, type(error).__name__, str(error))

    def end(self) -> None:
        """The optimizer has been collected, or the process is exiting."""
        if self._process != os.getpid():
            return
        self.has_ended = True
        try:
            self.settle()
        except ConnectionFailed:
            if self._queued:
                self._queued[0].abandon()
            self.settle()
        self.log()
