"""Reads an HTTP/1.1 reply from a socket.

http.client does that too, but takes longer over a reply's head than the daemon over a small call.
"""

import json
import re
import socket
import sys
from collections.abc import Callable
from io import BytesIO
from typing import Any

from ._areas import Area
from ._errors import BadReply, ConnectionFailed

_RECEIVED_BYTES = 64 << 10  # asked of the socket at a time, unless the caller has a place for more
_LONGEST_HEAD = 64 << 10
_UNBOUNDED = sys.maxsize
_BLANK_LINE = re.compile(rb"\n\r?\n")
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) ([1-9]\d\d)\s")
_CHUNK_LINE = re.compile(rb"([0-9a-fA-F]{1,15})[;\s]")


class Headers:
    """Any spelling of a name finds its value, and a missing one gives None.

    Most of a reply's fields are never asked for, so each is looked for only when it is.
    """

    def __init__(self, head: str) -> None:
        self._head = head
        self._lowered = head.lower()

    def __getitem__(self, name: str) -> Any:
        if (begin := self._lowered.rfind(f"\n{name.lower()}:")) < 0:
            return None
        return self._head[begin + len(name) + 2 : self._head.find("\n", begin + 1)].strip()


class Reply:
    """The reply to the request that last went out on a connection. `read_head` comes first.

    A `with` block ends by closing the connection, or by passing it to `keep` if it can serve again.
    """

    status: int
    headers: Headers
    area: Area | None = None
    """If there is one, the body has only its text, and the bytes of its tensors lie here."""
    _give_back: Callable[[], None] | None = None

    def __init__(
        self, connection: socket.socket, url: str, keep: Callable[[socket.socket], None]
    ) -> None:
        self.resent = False
        """Whether the request went out twice."""
        self.is_last = False
        """Whether the connection can serve no further request."""
        self._connection = connection
        self._url = url
        self._keep = keep
        self._received = BytesIO()
        self._left = 0  # bytes of the body, or of its current chunk
        self._is_chunked = False  # until the last chunk has been read
        self._has_chunks = False  # once the first has begun
        self._ends_at_close = False

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        is_reusable = False
        try:
            if not failure:
                has_more = (self._left or self._is_chunked) and self.read(1)
                is_reusable = not (has_more or self.is_last or self._received.read(1))
        finally:
            if is_reusable:
                self._keep(self._connection)
            else:
                self._connection.close()
            if self._give_back:
                self.area = None
                self._give_back()

    def take_over(self, area: Area, give_back: Callable[[], None]) -> None:
        """Keeps the staging area that the request named until the end of the `with` block."""
        self._give_back = give_back
        if (offset := self.headers["x-numd-staged-at"]) and offset.isdecimal():
            self.area = area
            area.seek(int(offset))

    def read_head(self, *, or_interim: bool = False) -> bool:
        """Reads up to the body, or raises OSError.

        With `or_interim` it also stops after a head such as 100 Continue, and then gives False.
        """
        while True:
            head = self._next_head()
            if not (start := _STATUS_LINE.match(head)):
                raise ConnectionError("the reply is not HTTP")
            self.status = int(start[2])
            if self.status >= 200:
                break
            if or_interim:
                return False
        self.headers = headers = Headers(head)
        if start[1] == "0" or "close" in (headers["connection"] or "").lower():
            self.is_last = True
        if self.status not in (204, 304):
            self._find_end(headers["transfer-encoding"], headers["content-length"])
        return True

    def read(self, size: int | None = None, /) -> bytes:
        """Up to `size` bytes, and fewer only at the body's true end."""
        wanted = _UNBOUNDED if size is None else size
        part = self._read_some(wanted)
        if len(part) == wanted or not (self._left or self._is_chunked):
            return part
        whole = BytesIO()  # Joining the parts would hold a large body twice.
        while part:
            wanted -= whole.write(part)
            part = self._read_some(wanted)
        return whole.getvalue()

    def readinto(self, into: memoryview, /) -> int:
        """Fills all of `into`, which is the next tensor if the tensors lie in an area."""
        if self.area:
            return self.area.readinto(into)
        done = 0
        try:
            while done < len(into):
                room = into[done : done + (self._left or self._next_chunk())]
                if not room:
                    raise ConnectionError("the body is too short")
                count = self._received.readinto(room) or self._connection.recv_into(room)
                if not count:
                    raise ConnectionError("the connection was closed")
                self._left -= count
                done += count
        except OSError as cause:
            raise self._cut_off() from cause
        return done

    def json(self) -> Any:
        body = self.read()
        try:
            return None if self.status == 204 else json.loads(body.decode())
        except ValueError:
            raise BadReply(f"{self._url} did not reply in JSON; is it numd?", self.status) from None

    def _next_head(self) -> str:
        """The lines up to the next blank one, each with its end."""
        data = self._received.read() or self._receive()
        while not (blank := _BLANK_LINE.search(data)):
            if len(data) > _LONGEST_HEAD or not b"HTTP/1.".startswith(data[:7]):
                raise ConnectionError("the reply is not HTTP")
            data += self._receive()
        self._received = BytesIO(data)
        self._received.seek(blank.end())
        return data[: blank.start() + 1].decode("latin-1")

    def _find_end(self, encoding: str | None, length: str | None) -> None:
        """The daemon gives a length, but a proxy may send chunks, or just close the connection."""
        if encoding is not None:
            if encoding.lower() != "chunked":
                raise ConnectionError(f"the reply has the unknown transfer coding {encoding!r}")
            self._is_chunked = True
        elif length is not None:
            if not length.isdecimal() or len(length) > 18:
                raise ConnectionError(f"the reply has the length {length!r}")
            self._left = int(length)
        else:
            self._left, self._ends_at_close, self.is_last = _UNBOUNDED, True, True
            # No such reply of numd's is empty, so one that ends here has broken off.
            self._received = BytesIO(self._received.read() or self._receive())

    def _read_some(self, most: int) -> bytes:
        """At least one byte, unless none is wanted or the body has ended."""
        try:
            count = most and min(most, self._left or self._next_chunk())
            if not count:
                return b""
            if not (part := self._received.read(count)):
                self._received = BytesIO(self._receive(may_end=self._ends_at_close))
                part = self._received.read(count)
        except OSError as cause:
            raise self._cut_off() from cause
        self._left = self._left - len(part) if part else 0
        return part

    def _next_chunk(self) -> int:
        """Reads up to the next chunk's data, and gives its length. That is 0 at the body's end."""
        if not self._is_chunked:
            return 0
        if self._has_chunks and not self._next_line().isspace():
            raise ConnectionError("a chunk is longer than it said")
        self._has_chunks = True
        if not (length := _CHUNK_LINE.match(self._next_line())):
            raise ConnectionError("a chunk has no length")
        self._left = int(length[1], 16)
        if not self._left:
            while not self._next_line().isspace():  # a trailer
                pass
            self._is_chunked = False
        return self._left

    def _next_line(self) -> bytes:
        line = self._received.readline()
        while not line.endswith(b"\n"):
            if len(line) > _LONGEST_HEAD:
                raise ConnectionError("a line between chunks is too long")
            self._received = BytesIO(self._receive())
            line += self._received.readline()
        return line

    def _receive(self, *, may_end: bool = False) -> bytes:
        data = self._connection.recv(_RECEIVED_BYTES)
        if not (data or may_end):
            raise ConnectionError("the connection was closed")
        return data

    def _cut_off(self) -> ConnectionFailed:
        return ConnectionFailed(f"the reply from numd at {self._url} broke off")
