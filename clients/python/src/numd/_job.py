"""A handle on work that the daemon does while the caller goes on."""

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from ._errors import Busy, Error, NotFound, Restarted, Unavailable
from ._http import Request, Transport, escape, target
from ._replies import Reply

_LONGEST_POLL_SECONDS = 30.0
_PENDING = 202

Reader: TypeAlias = Callable[[Reply], Callable[[], Any]]
"""Reads a job's reply. What it gives makes the result, and may wait for the client's other work."""


class DroppedJobs:
    """A client's jobs whose handles are gone, until their places in the daemon are freed.

    A finalizer only lists its job, since it can run on any thread and in the midst of any code.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._jobs: deque[tuple[int, str]] = deque()

    def watch(self, job: "Job", path: str) -> Callable[[], object]:
        """Gives a function that ends the watch."""
        return weakref.finalize(job, self._jobs.append, (os.getpid(), path)).detach

    def free(self) -> None:
        """Those that store something still run."""
        with suppress(IndexError, Error):  # they expire, and the caller's own outcome matters more
            while True:
                process, path = self._jobs.popleft()
                if process == os.getpid():  # a forked child's parent may still want the result
                    with suppress(NotFound):
                        self._transport.json(Request("DELETE", path))


class Job:
    """Queued work. `Program.submit` makes these.

    The daemon keeps a job until its outcome has been fetched, or until `cancel`, `delete` or the
    daemon's --job-ttl ends it. If the handle is dropped before that, the client's next `submit`
    or `close` deletes the job.
    """

    def __init__(
        self, transport: Transport, dropped: DroppedJobs, request: Request, read: Reader
    ) -> None:
        """Queues the request. `read` gets the reply that it would have had."""
        self._transport = transport
        self._poll_request = Request(
            "GET",
            "",
            accept=request.accept,
            reply_bytes=request.reply_bytes,
            reply_device=request.reply_device,
        )
        self._has_effect = request.once  # only work that stores is unsafe to repeat
        self._read = read
        self._outcome: Callable[[], Any] | Error | None = None
        # This guards the outcome, so that a poll that a cancel cuts short waits for its verdict.
        self._ending = threading.RLock()
        self._changed_nothing: bool | None = None  # known once it is fetched or cancelled
        dropped.free()
        headers = {**request.headers, "Prefer": "respond-async"}
        request = replace(request, headers=headers, once=True, reply_bytes=0, reply_device=None)
        self.id: str = transport.json(request)["job"]
        self._path = f"/v1/jobs/{escape(self.id)}"
        self._end_watch = dropped.watch(self, self._path)

    def __repr__(self) -> str:
        return f"<numd.Job {self.id!r}>"

    def done(self) -> bool:
        """Whether it has succeeded, failed or been cancelled, so that `result` will not wait."""
        if self._outcome is None:
            self._poll(0)
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> Any:
        """Waits, and gives its result or raises its error, as often as asked.

        After `timeout` seconds it raises TimeoutError. The job goes on then, as it does after
        Ctrl-C.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds or None, not {timeout}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # The daemon is silent while it waits, and the client's own timeout limits a silence.
        longest = min(_LONGEST_POLL_SECONDS, (self._transport.timeout or math.inf) / 2)
        while self._outcome is None:
            self._poll(min(max(deadline - time.monotonic(), 0), longest))
            if self._outcome is None and time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.id} is still pending after {timeout} seconds")
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome()

    def cancel(self) -> bool:
        """Stops it, even while it runs, and frees it. Any thread may do so while another waits.

        True if it has stored nothing and never will. A job that had ended keeps its outcome.
        """
        with self._ending:
            self.done()
            if self._changed_nothing is None:
                request = Request("DELETE", target(self._path, {"cancel": True}), once=True)
                with self._transport.open(request) as reply:
                    self._changed_nothing = reply.headers["X-Numd-Cancelled"] == "true"
                self._abandon(
                    "was cancelled" if self._changed_nothing else "was cancelled too late"
                )
            return self._changed_nothing

    def delete(self) -> None:
        """Frees it without fetching its result. It still runs if it stores something."""
        with self._ending:
            if self._outcome is None:
                self._transport.json(Request("DELETE", self._path, once=True))
                self._abandon("was deleted")

    def _abandon(self, fate: str) -> None:
        self._outcome = NotFound(f"job {self.id} {fate}, and has no result to give")
        self._end_watch()

    def _poll(self, seconds: float) -> None:
        request = replace(self._poll_request, target=target(self._path, {"wait": seconds}))
        outcome: Callable[[], Any] | Error
        try:
            with self._transport.open(request) as reply:
                if reply.status == _PENDING:
                    reply.json()
                    return
                outcome = cache(self._read(reply))
        except Error as error:
            outcome = error
        with self._ending:
            if self._outcome is None:
                self._conclude(outcome)

    def _conclude(self, outcome: Callable[[], Any] | Error) -> None:
        # These can be failures of the poll, and so may not cost the job its result.
        if isinstance(outcome, Error) and (
            outcome.status is None or isinstance(outcome, Busy | Unavailable | Restarted)
        ):
            raise outcome
        self._outcome = outcome
        self._end_watch()
        if isinstance(outcome, NotFound) and outcome.call is None:
            return  # the job has gone, and what it did is unknown
        self._changed_nothing = isinstance(outcome, Error) or not self._has_effect
        with suppress(Error):  # it expires, and its outcome matters more
            self._transport.json(Request("DELETE", self._path))
