"""Opens sockets to a daemon, and keeps them between requests."""

import os
import select
import socket
import ssl
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

# Half of the daemon's patience, so that a request never races with its closing of the connection.
_LONGEST_IDLE_SECONDS = 30.0
_CONNECT_SECONDS = 10.0
_BRIEF_SECONDS = 0.008  # Sleeping through a longer wait adds little to it.
_DISPLACED_SECONDS = 0.0005
_RESTING_FACTOR = 30


def is_readable(connection: socket.socket, seconds: float = 0) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([connection], [], [], seconds)[0])
    poller = select.poll()  # select cannot watch a descriptor above 1023
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class Watcher:
    """Keeps a core busy until a reply comes, since a core that sleeps wakes slow and cold.

    It does so only while replies come soon, and while nothing else wants the core or the GIL.
    Threads share a watcher without a lock, since a stale guess costs only time.
    """

    def __init__(self) -> None:
        self._was_brief = True
        self._resting_until = 0.0

    def watch(self, connection: socket.socket) -> None:
        """Returns when there is something to read, or when the wait has proved to be long."""
        now = time.monotonic()
        deadline = now + _BRIEF_SECONDS
        if self._was_brief and hasattr(os, "sched_yield"):
            while self._resting_until <= now < deadline:
                os.sched_yield()  # Linux tends to wake the daemon's thread on the writer's core.
                has_come = is_readable(connection)
                before, now = now, time.monotonic()
                if now - before > _DISPLACED_SECONDS:
                    # A thread that sleeps gets its core back sooner than one that has yielded.
                    self._resting_until = now + _RESTING_FACTOR * min(now - before, _BRIEF_SECONDS)
                if has_come:
                    return
        self._was_brief = is_readable(connection, max(deadline - now, 0))


def _trusting(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as cause:
        raise ValueError(f"cannot read certificates from {ca_file!r} ({cause})") from cause


class _Idle(NamedTuple):
    connection: socket.socket
    since: float
    process: int


def _close_all(idle: deque[_Idle]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().connection.close()


class Pool:
    """The connections to one URL.

    It has no lock that a fork could leave held: a deque's pop and append are atomic. A forked
    child closes its copies of the parent's sockets, which the parent does not notice.
    """

    def __init__(self, url: str, timeout: float | None, ca_file: str | None) -> None:
        self._timeout = timeout
        self._idle: deque[_Idle] = deque()
        self._tls: ssl.SSLContext | None = None
        self._socket_path = url.removeprefix("unix:") if url.startswith("unix:") else ""
        self.authority, self.base_path = "localhost", ""
        weakref.finalize(self, _close_all, self._idle)
        if self._socket_path:
            return
        parts = urlsplit(url)
        extras = parts.query or parts.fragment or "@" in parts.netloc or " " in url
        if parts.scheme not in ("http", "https") or not parts.hostname or extras:
            raise ValueError(f"{url!r} is not http://HOST:PORT, https://HOST or unix:PATH")
        if parts.scheme == "https":
            self._tls = _trusting(ca_file)
        self._host = parts.hostname
        self._port = (443 if self._tls else 80) if parts.port is None else parts.port
        self.authority, self.base_path = parts.netloc, parts.path.rstrip("/")

    def connect(self) -> socket.socket:
        if self._socket_path:
            connection = socket.socket(socket.AF_UNIX)
        else:
            patience = min(self._timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
            connection = socket.create_connection((self._host, self._port), patience)
        try:
            connection.settimeout(self._timeout)
            if self._socket_path:
                connection.connect(self._socket_path)
                return connection
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._tls:
                return self._tls.wrap_socket(connection, server_hostname=self._host)
        except BaseException:
            connection.close()
            raise
        return connection

    def take(self) -> socket.socket | None:
        """A kept connection that is still open, if there is one."""
        while True:
            try:
                connection, since, process = self._idle.pop()
            except IndexError:
                return None
            recent = time.monotonic() - since < _LONGEST_IDLE_SECONDS
            if process == os.getpid() and recent and not is_readable(connection):
                return connection
            connection.close()

    def keep(self, connection: socket.socket) -> None:
        self._idle.append(_Idle(connection, time.monotonic(), os.getpid()))

    def close(self) -> None:
        _close_all(self._idle)
