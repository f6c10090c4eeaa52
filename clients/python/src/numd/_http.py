"""One request and its reply: when it is sent again, and what is raised when it fails."""

import copy
import json
import math
import os
import secrets
import socket
import ssl
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from ._areas import Area
from ._connections import Pool, Watcher, is_readable
from ._errors import Busy, ConnectionFailed, Error, OutOfMemory, QuotaExceeded, from_reply
from ._inputs import refuse_masked
from ._interrupts import hang_up, interruptible
from ._replies import Reply
from ._staging import Staging
from ._tensors import HostTensor, dtype_name, is_dtype

JSON = "application/json"
RAW = "application/octet-stream"

_JOINED_BYTES = 64 << 10  # parts under this size are copied together, to save system calls
_SLICE_BYTES = 4 << 20  # the timeout covers a whole sendall, so none may be long
_ASKING_BYTES = 1 << 20  # from here on, a body waits to hear that it is wanted
_ASKING_SECONDS = 1.0
_WANT_OF_ROOM = (QuotaExceeded, OutOfMemory, Busy)

_owner_ids: dict[int, str] = {}


def owner_id() -> str:
    """Tells this process from any other that reaches a daemon, its forked children included."""
    process = os.getpid()
    return _owner_ids.get(process) or _owner_ids.setdefault(process, secrets.token_hex(12))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_owner_ids.clear)  # A dead ancestor's pid can come again.


def _plain(value: Any) -> Any:
    if is_dtype(value):
        return dtype_name(value)
    refuse_masked(value)  # tolist would give None, which stands for the default
    if hasattr(value, "tolist"):  # scalars and arrays of NumPy's and torch's
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent to numd as an argument")


to_json = json.JSONEncoder(separators=(",", ":"), default=_plain).encode


def target(path: str, query: Mapping[str, object] | None = None) -> str:
    """The path with a query, in which None stands for an absent key."""
    pairs = [
        f"{escape(key)}={escape(_text(value))}"
        for key, value in (query or {}).items()
        if value is not None
    ]
    return f"{path}?{'&'.join(pairs)}" if pairs else path


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    # Most arguments are of these kinds, over which the JSON encoder takes several times as long.
    if isinstance(value, bool):
        return "true" if value else "false"
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    return dtype_name(value) if is_dtype(value) else to_json(value)


@lru_cache(maxsize=1024)
def escape(text: str) -> str:
    return quote(text, safe="")


@dataclass
class Request:
    method: str
    target: str
    body: Sequence[memoryview] = ()
    content_type: str | None = None
    accept: str = JSON
    headers: Mapping[str, str] = field(default_factory=dict)
    once: bool = False
    """A repeat could do harm, or would report a failure although the first one worked."""
    tensors: Sequence[HostTensor] = ()
    """Their bytes follow `body`, unless they go through a staging area."""
    reply_bytes: int = 0
    """The room that the reply's tensors are expected to take in one."""
    reply_device: Any = None
    """The GPU on which those end up, if there is one."""
    meanwhile: Callable[[], None] | None = None
    """Work to do while the daemon answers. It is called each time that the request has gone out."""

    @classmethod
    def of_json(cls, method: str, target: str, value: object, *, once: bool = False) -> "Request":
        return cls(method, target, [memoryview(to_json(value).encode())], JSON, once=once)


class _Expectation(threading.local):
    instance: str | None = None


class Transport:
    """Sends one client's requests, from any number of threads."""

    def __init__(
        self,
        url: str,
        client: str | None,
        token: str | None,
        timeout: float | None,
        connections: int,
        ca_file: str | None,
        staging: bool = False,
    ) -> None:
        self.url = url
        self.timeout = timeout
        self.connections = connections
        self.instance: str | None = None
        self.pool = Pool(url, timeout, ca_file)
        self.staging = Staging(partial(Transport._ask_for_area, weakref.proxy(self)), staging)
        self._ca_file = ca_file
        self._is_pinned = True
        self._this_thread = _Expectation()
        self._watcher = Watcher()
        headers = {"Host": self.pool.authority}
        if client:
            headers["X-Numd-Client"] = client
        if token:
            headers["Authorization"] = f"Bearer {token}"
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the value for {name} must be printable ASCII")
        self._standing_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def unpinned(self, timeout: float) -> "Transport":
        """The same client with connections of its own, whose requests any instance may answer."""
        other = copy.copy(self)
        other.timeout, other.pool = timeout, Pool(self.url, timeout, self._ca_file)
        other._is_pinned = False
        return other

    @contextmanager
    def expecting(self, instance: str) -> Iterator[None]:
        """This thread's requests in the block go to that instance, whichever the client's is."""
        before = self._this_thread.instance
        self._this_thread.instance = instance
        try:
            yield
        finally:
            self._this_thread.instance = before

    def begin(self, connection: socket.socket, request: Request) -> None:
        """Sends a request, and leaves its reply to `finish`. No other may go out in between."""
        with suppress(OSError):  # Reading the reply reports the failure.
            _send(connection, self._head(request, _length(request)), request.body)

    def finish(self, connection: socket.socket) -> tuple[str, bytes]:
        """The instance and the body of the reply to what `begin` sent. A refusal is raised."""
        reply = Reply(connection, self.url, self.pool.keep)
        try:
            reply.read_head()
        except OSError as cause:
            raise ConnectionFailed(f"no reply from numd at {self.url} ({cause})") from cause
        body = reply.read()
        if reply.status >= 300:
            raise _refusal(reply, body)
        return reply.headers["X-Numd-Instance"], body

    def json(self, request: Request) -> Any:
        with self.open(request) as reply:
            return reply.json()

    def open(self, request: Request) -> Reply:
        """The reply, for a `with` block, if it is a success. Any other is raised."""
        if request.tensors or request.reply_bytes:
            loan = self.staging.borrow(request.tensors, request.reply_bytes, request.reply_device)
            if loan:
                return self._open_staged(request, *loan)
        return self._open(request)

    def _ask_for_area(self, memory: str, nbytes: int) -> Any:
        return self.json(
            Request("POST", target("/v1/staging", {"bytes": nbytes, "memory": memory}))
        )

    def _open_staged(self, request: Request, area: Area, give_back: Callable[[], None]) -> Reply:
        """The reply may overwrite the tensors in the area, so any second try sends them."""
        try:
            headers = {**request.headers, "X-Numd-Staging": area.id}
            if request.tensors:
                headers["X-Numd-Staged-Bytes"] = str(area.fill(request.tensors))
            reply = self._open(replace(request, headers=headers, tensors=(), once=True))
        except Error as error:
            is_lost = isinstance(error, ConnectionFailed)
            is_hindrance = "staging" in error.details or isinstance(error, _WANT_OF_ROOM)
            if error._is_daemons and not (is_lost or is_hindrance):
                give_back()
                raise
            area.close()  # Unless the daemon has answered, it may yet write there.
            may_repeat = not (request.once or isinstance(error.__cause__, TimeoutError))
            if not (is_hindrance or (is_lost and may_repeat)):
                raise
        except BaseException:
            area.close()
            raise
        else:
            reply.take_over(area, give_back)
            return reply
        del area, give_back  # Unmapping it makes room.
        reply = self._open(request)
        reply.resent |= is_lost
        return reply

    def _open(self, request: Request) -> Reply:
        reply = self._deliver(request)
        self.instance = self.instance or reply.headers["X-Numd-Instance"]
        if reply.status >= 300:
            with reply:
                body = reply.read()
            raise _refusal(reply, body)
        return reply

    def _deliver(self, request: Request) -> Reply:
        """Only a kept connection earns a second try: it may have been dead before it was used."""
        kept = self.pool.take()
        try:
            if kept:
                try:
                    return self._exchange(kept, request)
                except OSError as cause:
                    if request.once or isinstance(cause, TimeoutError):
                        raise
            reply = self._exchange(self.connect(), request)
        except ConnectionFailed:
            raise
        except OSError as cause:
            raise ConnectionFailed(
                f"no reply from numd at {self.url} ({cause}); "
                "the request took effect whole or not at all"
            ) from cause
        reply.resent = kept is not None
        return reply

    def connect(self) -> socket.socket:
        try:
            return self.pool.connect()
        except ssl.SSLCertVerificationError as cause:
            raise ConnectionFailed(
                f"cannot trust numd at {self.url} ({cause.verify_message}); "
                "ca_file names a private authority"
            ) from cause
        except OSError as cause:
            raise ConnectionFailed(
                f"cannot connect to numd at {self.url} ({cause}); is it running there?"
            ) from cause

    def _exchange(self, connection: socket.socket, request: Request) -> Reply:
        """Sends the request and reads the reply's head. On failure the connection is closed."""
        try:
            reply = Reply(connection, self.url, self.pool.keep)
            length = _length(request)
            asks = length >= _ASKING_BYTES
            head = self._head(request, length, asks)
            if asks:
                _try_sending(connection, head, ())
                # Silence means that something on the way ignores Expect.
                if is_readable(connection, _ASKING_SECONDS) and reply.read_head(or_interim=True):
                    reply.is_last = True  # The other end may still be waiting for the body.
                    return reply
            body = [*request.body, *[tensor.data.data for tensor in request.tensors]]
            reply.is_last = not _try_sending(connection, b"" if asks else head, body)
            if request.meanwhile:
                request.meanwhile()
            # Only a POST computes. The requests that clean up after one must go through.
            if request.method == "POST":
                with interruptible(connection):
                    self._watcher.watch(connection)
                    reply.read_head()
            else:
                reply.read_head()
        except BaseException:
            hang_up(connection)
            connection.close()
            raise
        return reply

    def _head(self, request: Request, length: int, asks: bool = False) -> bytes:
        head = (
            f"{request.method} {self.pool.base_path}{request.target} HTTP/1.1\r\n"
            f"{self._standing_lines}Accept: {request.accept}\r\n"
        )
        for name, value in request.headers.items():
            head += f"{name}: {value}\r\n"
        if request.content_type:
            head += f"Content-Type: {request.content_type}\r\n"
        if request.method != "GET":
            head += f"Content-Length: {length}\r\n"
        if asks:
            head += "Expect: 100-continue\r\n"
        if self._is_pinned and (instance := self._this_thread.instance or self.instance):
            head += f"X-Numd-Instance: {instance}\r\n"
        return f"{head}X-Numd-Owner: {owner_id()}\r\n\r\n".encode()


def _refusal(reply: Reply, body: bytes) -> Error:
    error = from_reply(reply.status, body)
    error._is_daemons = reply.headers["X-Numd-Instance"] is not None
    return error


def _length(request: Request) -> int:
    return sum([part.nbytes for part in request.body] + [t.nbytes for t in request.tensors])


def _try_sending(connection: socket.socket, head: bytes, body: Sequence[memoryview]) -> bool:
    """A refusal can close the connection under the request. Its reply is there to be read."""
    try:
        _send(connection, head, body)
    except (ConnectionError, ssl.SSLEOFError):
        return False
    return True


def _send(connection: socket.socket, head: bytes, body: Sequence[memoryview]) -> None:
    joined = bytearray(head)
    for part in body:
        short = len(part) < _JOINED_BYTES
        if short:
            joined += part
        if joined and (not short or len(joined) >= _JOINED_BYTES):
            connection.sendall(joined)
            joined.clear()
        if not short:
            for begin in range(0, len(part), _SLICE_BYTES):
                connection.sendall(part[begin : begin + _SLICE_BYTES])
    if joined:
        connection.sendall(joined)
