"""This process as the owner of runs and optimizers: its claims, and how they outlast a restart."""

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ._client import Client
from ._errors import (
    Changed,
    Error,
    InUse,
    NotFound,
    Restarted,
    Vanished,
    is_absence,
)
from ._heartbeat import Heartbeat, is_stop, now
from ._http import Request, target

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 10.0  # for renewals and releases, which nobody has asked to wait for
_POLL_SECONDS = 0.1
_MOST_CUTS = 3  # A proxy may cut one request off every time, as it does with a slow one.

_log = logging.getLogger("numd")


@dataclass(eq=False)
class _Entry:
    """What an owner knows of a Claim. It has no reference to the Claim, which can be collected."""

    release_target: str
    ended: bool = False


class _Owner:
    """This process under one client of one daemon. It has a heartbeat while it has any claim.

    A finalizer can run in any thread at any moment, even one that holds the lock. So it only
    queues its claim, and whoever has the lock releases the queued ones before letting go.
    """

    def __init__(self, client: Client) -> None:
        self.url, self.name, self.process = client.url, client.name, os.getpid()
        self.heartbeat: Heartbeat | None = None
        self.newest: dict[str, _Entry] = {}
        self.transport = client._transport.unpinned(_PATIENCE_SECONDS)
        self._lock = threading.Lock()
        self._ended: deque[_Entry] = deque()
        self._unreleased: set[str] = set()

    @property
    def streak(self) -> object | None:
        return heartbeat.streak if (heartbeat := self.heartbeat) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._tidy()

    def register(self) -> str:
        """Sees to it that a request is held, and gives the daemon's instance. The caller holds the
        lock."""
        if self.heartbeat:
            self.heartbeat.revive()
        else:
            self.heartbeat = Heartbeat(self.transport, self._tick)
        return self.heartbeat.instance

    def end(self, entry: _Entry) -> None:
        if self.process != os.getpid():
            return
        entry.ended = True
        self._ended.append(entry)
        heartbeat = self.heartbeat
        if not heartbeat or heartbeat.thread is not threading.current_thread():
            self._tidy()

    def _tick(self) -> None:
        """A release can wait in the client's queue, which the heartbeat must never do."""
        if (self._ended or self._unreleased) and not self._lock.locked():
            threading.Thread(target=self._tidy, name="numd-release", daemon=True).start()

    def _tidy(self) -> None:
        while self._lock.acquire(blocking=False):
            try:
                self._release_ended()
            finally:
                self._lock.release()
            if not self._ended:
                return

    def _release_ended(self) -> None:
        while self._ended:
            entry = self._ended.popleft()
            if self.newest.get(entry.release_target) is entry:
                del self.newest[entry.release_target]
                self._unreleased.add(entry.release_target)
        self._unreleased -= self.newest.keys()
        for where in list(self._unreleased):
            try:
                self.transport.json(Request("DELETE", where))
            except Error as error:
                if is_absence(error) or is_stop(error):
                    break  # The heartbeat has it tried again.
                _log.debug("%s was not released: %s", where, error)
            self._unreleased.remove(where)
        if not self.newest and self.heartbeat:
            self.heartbeat.stop()  # Hanging up ends any claim that is left.
            self.heartbeat = None
            self._unreleased.clear()
            self.transport.pool.close()


_owners: list[_Owner] = []
_owners_lock = threading.Lock()


def _owner_for(client: Client) -> _Owner:
    """Two URLs may lead to one daemon, where one heartbeat would hang up on the other's claims."""
    name, instance = client.name, client.instance()
    with _owners_lock:
        same = [owner for owner in _owners if owner.name == name]
        for owner in same:
            if (heartbeat := owner.heartbeat) and heartbeat.instance == instance:
                return owner
        for owner in same:
            if owner.url == client.url:
                if not owner.heartbeat:  # The token or the certificates may have changed.
                    owner.transport = client._transport.unpinned(_PATIENCE_SECONDS)
                return owner
        _owners.append(_Owner(client))
        return _owners[-1]


@atexit.register
def _announce_exit() -> None:
    for owner in _owners:
        if heartbeat := owner.heartbeat:
            heartbeat.announce_exit()


def _forget_owners() -> None:
    global _owners_lock
    _owners.clear()
    _owners_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_owners)


class Claim:
    """This process's hold on a name, which PUT `path` takes. It ends when it is collected.

    `reply` and `status` are those of the latest such request. `body` is JSON, and is sent again
    with each of them.
    """

    def __init__(
        self, client: Client, path: str, query: Mapping[str, object], body: object = None
    ) -> None:
        self.body = body
        self.reply: Any = None
        self.status = 0
        self._transport = client._transport
        self._path, self._query = path, query
        self._owner = _owner_for(client)
        self._streak: object | None = None
        self._is_working = False
        self._instance = client.instance()
        self._unanswered: set[str] = set()
        """The instances asked to carry the claim on. One may have, and its reply been lost."""
        member = {key: query.get(key) for key in ("worker", "rank")}
        self._entry = _Entry(target(f"{path.removesuffix('/owner')}/owner", member))
        self._finalizer = weakref.finalize(self, self._owner.end, self._entry)
        self._finalizer.atexit = False  # Exit handlers may still train, and the exit hangs up.
        with self._owner.locked():
            self._older = self._owner.newest.get(self._entry.release_target)
            self._owner.newest[self._entry.release_target] = self._entry
            try:
                self._put(None)
            except BaseException:
                self._give_way()  # The daemon may have granted it all the same.
                raise
        self._attached = self._instance

    @property
    def superseded(self) -> bool:
        """Whether a newer Claim of this process has taken the name."""
        newest = self._owner.newest.get(self._entry.release_target)
        return newest is not self._entry and not self.released

    @property
    def released(self) -> bool:
        return self._entry.ended

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which holds nothing."""
        return self._owner.process != os.getpid()

    @property
    def is_certain(self) -> bool:
        """Whether `confirm` would pass without asking the daemon."""
        return not (self.inherited or self.released or self.superseded or self._is_doubted)

    @property
    def _is_doubted(self) -> bool:
        has_lapsed = self._streak is None or self._streak is not self._owner.streak
        return has_lapsed or self._transport.instance != self._instance

    def release(self) -> None:
        """Ends the claim. It never raises: a release that fails is repeated in the background."""
        if not self.inherited:
            with self._owner.locked():
                self._finalizer()

    def undo(self) -> None:
        """As `release`, for a constructor that fails. A Claim that it superseded holds again."""
        with self._owner.locked():
            self._give_way()

    def confirm(self) -> None:
        """Raises unless the claim still holds. It asks the daemon only if there is any doubt."""
        if self.inherited:
            raise InUse("that name belongs to the process from which this one was forked")
        if self.released or self.superseded:
            raise Changed(
                "this process has given up that name, or has taken it anew for another object"
            )
        if self._is_doubted:
            self._reassert()

    def carry_on(self, work: Callable[[], _Result], reattach: Callable[[], None] | None) -> _Result:
        """Calls `work` under the claim, and again after a clean restart, or a relay's cutting in.

        Before the first work on each new daemon it calls `reattach`, unless this work needs none.
        Both must be safe to repeat after a failure.
        """
        if self._is_working or self.inherited:
            return work()
        self._is_working = True
        cuts = 0
        try:
            while True:
                try:
                    self.confirm()
                    # Another thread may move the client on to a daemon that this has not mapped.
                    with self._transport.expecting(self._instance):
                        if reattach and self._attached != self._instance:
                            reattach()
                            self._attached = self._instance
                        return work()
                except NotFound:
                    self.confirm()  # The process may have slept, and been evicted, in mid-work.
                    raise
                except Error as cause:
                    gone = isinstance(cause, Restarted) or is_absence(cause) or is_stop(cause)
                    before = self._instance
                    if not (gone and self._await_daemon(cause)):
                        raise
                    cuts += self._instance == before
                    if cuts > _MOST_CUTS:
                        raise
        finally:
            self._is_working = False

    def _await_daemon(self, cause: Error) -> bool:
        """Carries the claim over to a new daemon, or waits for the relay that leads to this one.
        False means that `cause` came of neither."""
        if isinstance(cause.__cause__, TimeoutError):
            return False  # The caller has waited as long as it is willing to.
        url, timeout = self._transport.url, self._transport.timeout or math.inf
        heartbeat = self._owner.heartbeat
        grace = min(heartbeat.grace, timeout) if heartbeat and is_absence(cause) else 0.0
        began, announced, logged = now(), is_stop(cause), False
        while True:
            try:
                with self._owner.locked():
                    instance = self._owner.register()
                if instance != self._instance:
                    self._reassert()
                    return True
                if not announced:
                    return bool(grace)
            except Error as error:
                if not (is_absence(error) or is_stop(error)):
                    raise
                heard = bool(heartbeat and heartbeat.has_heard_stop(self._instance))
                announced |= heard or is_stop(error)
                if not announced and now() - began >= grace:
                    raise _vanished(url, grace) from error
            if announced and now() - began > timeout:
                raise Vanished(
                    f"numd at {url} has stopped, and was not back within the client's timeout of "
                    f"{timeout:g} s; start it, and repeat this call"
                ) from cause
            if not logged:
                logged = True
                news = "is stopping" if announced else "cannot be reached"
                _log.warning("numd at %s %s; waiting for it", url, news)
            time.sleep(_POLL_SECONDS)

    def _reassert(self) -> None:
        with self._owner.locked():
            try:
                self._put(self._instance)
            except Restarted as refusal:
                if not any(map(self._holds_since, list(self._unanswered))):
                    raise Restarted(
                        "numd was killed, or keeps no state, and has lost whatever was not on its "
                        "disk; run the script again, or call Client.accept_restart() to go on",
                        refusal.status,
                    ) from None
            self._unanswered.clear()
        self._transport.instance = self._instance

    def _holds_since(self, instance: str) -> bool:
        try:
            self._put(instance)
        except (Changed, Restarted):
            return False
        return True

    def _put(self, since: str | None) -> None:
        """The caller holds the owner's lock."""
        where = target(self._path, {**self._query, "since": since})
        request = Request("PUT", where)
        if self.body is not None:
            request = Request.of_json("PUT", where, self.body)
        for must_register in (self._owner.streak is None, True):
            if must_register:
                self._owner.register()
            streak, expected = self._owner.streak, self._instance
            if since and self._owner.heartbeat:
                expected = self._owner.heartbeat.instance
                self._unanswered.add(expected)
            try:
                with self._transport.expecting(expected), self._transport.open(request) as reply:
                    self.reply, self.status = reply.json(), reply.status
                    self._instance, self._streak = expected, streak
                return
            except NotFound:  # The daemon does not know the owner.
                if must_register:
                    raise

    def _give_way(self) -> None:
        """The caller holds the owner's lock."""
        if self._older and not self._older.ended and not (self.superseded or self.released):
            self._owner.newest[self._entry.release_target] = self._older
        self._finalizer()


def _vanished(url: str, waited: float) -> Vanished:
    if waited:
        return Vanished(
            f"numd at {url} has been out of reach for {waited:g} s: it was killed, or a proxy or "
            "tunnel on the way is down. Start whichever it is, and run the script again"
        )
    return Vanished(
        f"numd at {url} has gone without stopping cleanly, so it has lost whatever was not on its "
        "disk; start it, and run the script again"
    )
