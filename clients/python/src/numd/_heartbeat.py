"""Shows a daemon that this process is alive, by keeping one request open at all times.

The daemon answers a held request only once the next has arrived. So a connection that closes while
its request is held means that the process has died, and the daemon knows that at once. A relay can
close it too, so a held request names its own port, by which the daemon sees whether there is one.
"""

import json
import math
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from ._connections import is_readable
from ._errors import Error, Unavailable
from ._http import Request, Transport, owner_id, target
from ._interrupts import hang_up

_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.4  # An owner that has hung up has half a second to come back.
_READING_SECONDS = 1.0

_connections: set[socket.socket] = set()
_forks = 0


def now() -> float:
    """Seconds on a clock that goes on while the machine sleeps."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time()


def is_stop(error: Error) -> bool:
    """Whether the daemon says that it is stopping. It has other reasons to be unavailable."""
    return isinstance(error, Unavailable) and "stopping" in str(error)


class Heartbeat:
    """The constructor registers this process and sends its first held request, or raises.

    After that a thread renews the registration until `stop`, and calls `tick` at each attempt. Only
    that thread sends held requests: if two did, either could hang up on the one that counts.
    """

    def __init__(self, transport: Transport, tick: Callable[[], None]) -> None:
        self.instance = ""
        """The instance of the daemon that answered last."""
        self.grace = 0.0
        """The seconds for which the daemon waits for this process if a relay cuts it off. It is 0
        without a relay, and a daemon that cannot be reached then is really gone."""
        self._stopping: set[str] = set()
        """The instances that have said that they are stopping cleanly."""
        self._transport = transport
        self._tick = tick
        self._timeout = 0.0
        self._renewed = -math.inf
        self._streak = object()
        self._held: socket.socket | None = None
        self._exiting: bool | None = None
        self._stopped = threading.Event()
        self._roused = threading.Event()
        self._register()
        self.thread = threading.Thread(target=self._beat, name="numd-heartbeat", daemon=True)
        self.thread.start()

    @property
    def streak(self) -> object | None:
        """Stays the same object for as long as nobody can have taken this process's claims.

        It is None while that cannot be ruled out.
        """
        return self._streak if now() - self._renewed < self._timeout * 2 / 3 else None

    def has_heard_stop(self, instance: str) -> bool:
        """Whether that instance, or the latest, has announced a clean stop."""
        return instance in self._stopping or self.instance in self._stopping

    def stop(self) -> None:
        self._stopped.set()
        self._roused.set()
        if held := self._held:
            hang_up(held)

    def announce_exit(self) -> None:
        """Tells the daemon not to wait for this process once it hangs up. Claims hold till then."""
        self._exiting = True
        if self.streak is not None:
            brief = self._transport.unpinned(_READING_SECONDS)
            with suppress(Error), closing(brief.pool):
                brief.json(self._renewal())

    def revive(self) -> None:
        """Returns once a request is held by the daemon that answers now, or raises."""
        try:
            while (instance := self._announce()) != self.instance or self.streak is None:
                if held := self._held:  # It leads to an earlier daemon, or has been forgotten.
                    hang_up(held)
                self._roused.set()
                deadline = now() + _READING_SECONDS
                while (self.instance != instance or self.streak is None) and now() < deadline:
                    time.sleep(0.002)
        except Error as error:
            self._catch_up()
            if is_stop(error):
                self._stopping.add(self.instance)
            raise

    def _catch_up(self) -> None:
        """Gives the thread time to read what the daemon has sent, which may announce a stop."""
        deadline = now() + _READING_SECONDS
        with suppress(OSError, ValueError):  # The thread has just closed the connection.
            while (held := self._held) and is_readable(held) and now() < deadline:
                time.sleep(0.002)

    def _beat(self) -> None:
        pause = 0.0
        while True:
            self._roused.wait(pause)
            self._roused.clear()
            if self._stopped.is_set():
                break
            try:
                if self._held is None:
                    self._register()
                else:
                    self._renew(self._held)
                pause = 0.0
            except Error as error:
                if is_stop(error):
                    self._stopping.add(self.instance)
                self._renewed = -math.inf
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) or _FIRST_PAUSE_SECONDS
                self._replace_held(None)
            self._tick()
        self._replace_held(None)

    def _announce(self) -> str:
        """Registers without holding a request, and gives the daemon's instance."""
        with closing(self._transport.connect()) as connection:
            self._transport.begin(connection, self._renewal(port=_port_of(connection)))
            instance, body = self._transport.finish(connection)
        terms = json.loads(body)
        self._timeout = float(terms["timeout"])
        self.grace = self._timeout if terms["relayed"] else 0.0
        return instance

    def _register(self) -> None:
        sent, instance = now(), self._announce()
        held = self._hold()
        self._note_renewal(sent)
        self.instance, self._held = instance, held

    def _renew(self, older: socket.socket) -> None:
        """The reply to the older request shows that the newer one has arrived."""
        answered = is_readable(older, self._timeout / 3)
        if answered:
            self._transport.finish(older)
        if self._stopped.wait(_FIRST_PAUSE_SECONDS if answered else 0):
            return
        sent, newer = now(), self._hold()
        try:
            if not answered:
                self._transport.finish(older)
        finally:
            self._replace_held(newer)
        self._note_renewal(sent)

    def _note_renewal(self, sent: float) -> None:
        if self.streak is None:
            self._streak = object()
        self._renewed = sent

    def _hold(self) -> socket.socket:
        while True:
            forks, connection = _forks, self._transport.connect()
            _connections.add(connection)
            if forks == _forks:
                break
            _close(connection)  # A child may have a copy that it did not know to close.
        try:
            if isinstance(connection, ssl.SSLSocket):
                # This reads the session tickets, which would otherwise pass for an early reply.
                self._transport.begin(connection, Request("GET", "/healthz"))
                self._transport.finish(connection)
            self._transport.begin(connection, self._renewal(wait=True, port=_port_of(connection)))
        except BaseException:
            _close(connection)
            raise
        return connection

    def _replace_held(self, newer: socket.socket | None) -> None:
        older, self._held = self._held, newer
        if older:
            _close(older)

    def _renewal(self, **query: object) -> Request:
        identity = {"host": socket.gethostname(), "process": os.getpid(), "exiting": self._exiting}
        return Request("PUT", target(f"/v1/owners/{owner_id()}", identity | query))


def _port_of(connection: socket.socket) -> int | None:
    return address[1] if isinstance(address := connection.getsockname(), tuple) else None


def _close(connection: socket.socket) -> None:
    hang_up(connection)
    connection.close()
    _connections.discard(connection)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _close_inherited() -> None:
    """A child's copy would hide the parent's death, and a shutdown would feign it."""
    while _connections:
        with suppress(OSError):
            os.close(_connections.pop().detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_count_fork, after_in_parent=_count_fork, after_in_child=_close_inherited
    )
