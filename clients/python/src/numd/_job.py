"""A handle on work that the daemon does while the caller goes on."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ._errors import Busy, Error, NotFound, Restarted, Unavailable
from ._http import Reply, Request, Transport, escape, target

_LONGEST_POLL_SECONDS = 30.0
_PENDING = 202


class Job:
    """Queued work. `Program.submit` makes these.

    The daemon keeps a job until its outcome has been fetched, or until `cancel`, `delete` or the
    daemon's --job-ttl ends it. Dropping the handle stops nothing.
    """

    def __init__(
        self, transport: Transport, request: Request, read: Callable[[Reply], Any]
    ) -> None:
        """Queues the request. `read` makes the result of the reply that it would have had."""
        self._transport = transport
        self._accept = request.accept
        self._has_effect = request.once  # only work that stores is unsafe to repeat
        self._read = read
        self._outcome: tuple[Any, Error | None] | None = None
        self._ending = (
            threading.Lock()
        )  # a poll that a cancel cuts short waits here for its verdict
        self._changed_nothing: bool | None = None  # known once it is fetched or cancelled
        headers = {**request.headers, "Prefer": "respond-async"}
        self.id: str = transport.json(replace(request, headers=headers, once=True))["job"]
        self._path = f"/v1/jobs/{escape(self.id)}"

    def __repr__(self) -> str:
        return f"<numd.Job {self.id!r}>"

    def done(self) -> bool:
        """Whether it has succeeded, failed or been cancelled, so that `result` will not wait."""
        if self._outcome is None:
            self._poll(0)
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> Any:
        """Waits, and gives its result or raises its error, as often as asked.

        After `timeout` seconds it raises TimeoutError, and the job goes on.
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
        result, error = self._outcome
        if error:
            raise error
        return result

    def cancel(self) -> bool:
        """Stops it, even while it runs, and frees it. Any thread may do so while another waits.

        True if it will have changed nothing, and False if it had already stored its results.
        """
        with self._ending:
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
        if self._outcome is None:
            self._transport.json(Request("DELETE", self._path, once=True))
            self._abandon("was deleted")

    def _abandon(self, fate: str) -> None:
        self._outcome = None, NotFound(f"job {self.id} {fate}, and has no result to give")

    def _poll(self, seconds: float) -> None:
        request = Request("GET", target(self._path, {"wait": seconds}), accept=self._accept)
        try:
            with self._transport.open(request) as reply:
                if reply.status == _PENDING:
                    reply.json()
                    return
                self._changed_nothing = not self._has_effect
                self._outcome = self._read(reply), None
        except Error as error:
            with self._ending:
                if self._outcome:
                    return
            # These can be failures of the poll, and so may not cost the job its result.
            if error.status is None or isinstance(error, Busy | Unavailable | Restarted):
                raise
            self._outcome = None, error
            if isinstance(error, NotFound) and error.call is None:
                return  # the job has gone, and what it did is unknown
            self._changed_nothing = self._changed_nothing is not False
        with suppress(Error):  # it expires, and its outcome matters more
            self._transport.json(Request("DELETE", self._path))
