"""One request and its reply: when it is sent again, and what is raised when it fails."""

import copy
import json
import os
import secrets
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from io import BufferedReader
from typing import Any, cast
from urllib.parse import quote

from ._connections import Pool, is_readable, watch
from ._errors import BadReply, ConnectionFailed, Error, from_reply
from ._inputs import refuse_masked
from ._interrupts import hang_up, interruptible
from ._tensors import dtype_name, is_dtype

JSON = "application/json"
RAW = "application/octet-stream"

_JOINED_BYTES = 64 << 10  # parts under this size are copied together, to save system calls
_SLICE_BYTES = 4 << 20  # the timeout covers a whole sendall, so none may be long
_ASKING_BYTES = 1 << 20  # from here on, a body waits to hear that it is wanted
_ASKING_SECONDS = 1.0

_owner_ids: dict[int, str] = {}


def owner_id() -> str:
    """Tells this process from any other that reaches a daemon, its forked children included."""
    process = os.getpid()
    return _owner_ids.get(process) or _owner_ids.setdefault(process, secrets.token_hex(12))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_owner_ids.clear)  # A dead ancestor's pid can come again.


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    if is_dtype(value):
        return dtype_name(value)
    refuse_masked(value)  # tolist would give None, which stands for the default
    if hasattr(value, "tolist"):  # scalars and arrays of NumPy's and torch's
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent to numd as an argument")


def target(path: str, query: Mapping[str, object] | None = None) -> str:
    """The path with a query, in which None stands for an absent key."""
    pairs = [
        f"{escape(key)}={escape(_text(value))}"
        for key, value in (query or {}).items()
        if value is not None
    ]
    return f"{path}?{'&'.join(pairs)}" if pairs else path


def _text(value: object) -> str:
    if is_dtype(value):
        return dtype_name(value)
    return value if isinstance(value, str) else to_json(value)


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
    spin_seconds: float = 0
    """How long to watch for the reply before sleeping, from which a core wakes slow and cold."""

    @classmethod
    def of_json(cls, method: str, target: str, value: object, *, once: bool = False) -> "Request":
        return cls(method, target, [memoryview(to_json(value).encode())], JSON, once=once)


class Reply:
    """A reply whose body is still to be read. `resent` says that the request went out twice."""

    def __init__(self, response: HTTPResponse, url: str, resent: bool) -> None:
        self._response = response
        self._url = url
        self.status = response.status
        self.headers = response.headers
        self.resent = resent

    def read(self, size: int | None = None, /) -> bytes:
        """Up to `size` bytes, and fewer only at the body's true end."""
        try:
            data = self._response.read(size)
        except (OSError, HTTPException) as cause:
            raise self._cut_off() from cause
        if size is not None and len(data) < size and self._response.length:
            raise self._cut_off()
        return data

    def readinto(self, into: memoryview, /) -> int:
        """Fills all of `into`."""
        done = 0
        while done < len(into):
            try:
                count = self._response.readinto(into[done:])
            except (OSError, HTTPException) as cause:
                raise self._cut_off() from cause
            if not count:
                raise self._cut_off()
            done += count
        return done

    def json(self) -> Any:
        body = self.read()
        try:
            return None if self.status == 204 else json.loads(body)
        except ValueError:
            raise BadReply(f"{self._url} did not reply in JSON; is it numd?", self.status) from None

    def _cut_off(self) -> ConnectionFailed:
        return ConnectionFailed(f"the reply from numd at {self._url} broke off")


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
    ) -> None:
        self.url = url
        self.timeout = timeout
        self.connections = connections
        self.instance: str | None = None
        self.pool = Pool(url, timeout, ca_file)
        self._ca_file = ca_file
        self._is_pinned = True
        self._this_thread = threading.local()
        self._headers = {"Host": self.pool.authority}
        if client:
            self._headers["X-Numd-Client"] = client
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the value for {name} must be printable ASCII")

    def unpinned(self, timeout: float) -> "Transport":
        """The same client with connections of its own, whose requests any instance may answer."""
        other = copy.copy(self)
        other.timeout, other.pool = timeout, Pool(self.url, timeout, self._ca_file)
        other._is_pinned = False
        return other

    @contextmanager
    def expecting(self, instance: str) -> Iterator[None]:
        """This thread's requests in the block go to that instance, whichever the client's is."""
        before = getattr(self._this_thread, "instance", None)
        self._this_thread.instance = instance
        try:
            yield
        finally:
            self._this_thread.instance = before

    def begin(self, connection: socket.socket, request: Request) -> None:
        """Sends a request that has no body, and leaves its reply to `finish`."""
        with suppress(OSError):  # Reading the reply reports the failure.
            connection.sendall(self._head(request))

    def finish(self, connection: socket.socket) -> tuple[str, bytes]:
        """The instance and the body of the reply to what `begin` sent. A refusal is raised."""
        try:
            with HTTPResponse(connection) as response:
                _read_head(response)
                body = response.read()
        except (OSError, HTTPException) as cause:
            raise ConnectionFailed(f"no reply from numd at {self.url} ({cause})") from cause
        if response.status >= 300:
            raise _refusal(response, body)
        return response.headers["X-Numd-Instance"], body

    def json(self, request: Request) -> Any:
        with self.open(request) as reply:
            return reply.json()

    @contextmanager
    def open(self, request: Request) -> Iterator[Reply]:
        """The reply if it is a success; any other is raised."""
        connection, response, resent = self._deliver(request)
        reusable = False
        try:
            reply = Reply(response, self.url, resent)
            self.instance = self.instance or reply.headers["X-Numd-Instance"]
            if reply.status >= 300:
                body = reply.read()
                reusable = _length(request) < _ASKING_BYTES  # or its body may still be owed
                raise _refusal(response, body)
            yield reply
            reusable = not reply.read(1)
        finally:
            response.close()
            if reusable and not response.will_close:
                self.pool.keep(connection)
            else:
                connection.close()

    def _deliver(self, request: Request) -> tuple[socket.socket, HTTPResponse, bool]:
        """Only a kept connection earns a second try: it may have been dead before it was used."""
        kept = self.pool.take()
        try:
            if kept:
                try:
                    return kept, self._exchange(kept, request), False
                except (OSError, HTTPException) as cause:
                    if request.once or isinstance(cause, TimeoutError):
                        raise
            fresh = self.connect()
            return fresh, self._exchange(fresh, request), kept is not None
        except ConnectionFailed:
            raise
        except (OSError, HTTPException) as cause:
            raise ConnectionFailed(
                f"no reply from numd at {self.url} ({cause}); "
                "the request took effect whole or not at all"
            ) from cause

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

    def _exchange(self, connection: socket.socket, request: Request) -> HTTPResponse:
        """Sends the request and reads the reply's head. On failure the connection is closed."""
        with ExitStack() as on_failure:
            on_failure.enter_context(connection)
            on_failure.callback(hang_up, connection)
            incoming = _Incoming(connection)
            response = HTTPResponse(cast(socket.socket, incoming), method=request.method)
            on_failure.enter_context(response)
            head = self._head(request)
            # A refusal can close the connection under the body. Its reply is there to be read.
            with suppress(ConnectionError, ssl.SSLEOFError):
                if _length(request) < _ASKING_BYTES:
                    _send(connection, [memoryview(head), *request.body])
                else:
                    connection.sendall(head)
                    if incoming.is_body_wanted():
                        _send(connection, request.body)
            watch(connection, request.spin_seconds)
            # Only a POST computes. The requests that clean up after one must go through.
            with interruptible(connection) if request.method == "POST" else nullcontext():
                _read_head(response)
            on_failure.pop_all()
        return response

    def _head(self, request: Request) -> bytes:
        length = _length(request)
        instance = getattr(self._this_thread, "instance", None) or self.instance
        headers = {
            **self._headers,
            **request.headers,
            "Accept": request.accept,
            "Content-Type": request.content_type,
            "Content-Length": None if request.method == "GET" else str(length),
            "Expect": "100-continue" if length >= _ASKING_BYTES else None,
            "X-Numd-Instance": instance if self._is_pinned else None,
            "X-Numd-Owner": owner_id(),
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value)
        first = f"{request.method} {self.pool.base_path}{request.target} HTTP/1.1"
        return f"{first}\r\n{lines}\r\n".encode()


def _read_head(response: HTTPResponse) -> None:
    """HTTPResponse takes a head that breaks off for a whole one, whose body is then empty."""
    response.begin()
    if response.length is None and not response.chunked and not response.peek(1):
        raise HTTPException("the reply broke off")


def _refusal(response: HTTPResponse, body: bytes) -> Error:
    error = from_reply(response.status, body)
    error._is_daemons = "X-Numd-Instance" in response.headers
    return error


def _length(request: Request) -> int:
    return sum(part.nbytes for part in request.body)


class _Incoming:
    """Stands in for the socket of an HTTPResponse, so that both can use one read buffer.

    HTTPResponse skips a 100 Continue and waits for the final reply, and a TLS socket cannot peek.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rb")

    def makefile(self, mode: str) -> BufferedReader:
        """The response takes the stream over, and closes it."""
        return self._stream

    def is_body_wanted(self) -> bool:
        if not is_readable(self._connection, _ASKING_SECONDS):
            return True  # something on the way ignores Expect
        return b"100".startswith(self._stream.peek()[len("HTTP/1.1 ") :][:3])


def _send(connection: socket.socket, parts: Sequence[memoryview]) -> None:
    joined = bytearray()
    for part in parts:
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
