"""The client's reader of HTTP replies, on input that is split, cut off and garbled at random."""

import random
from contextlib import suppress
from dataclasses import dataclass

import numd
import pytest
from numd._replies import Reply

FRAMINGS = ["length", "chunks", "close"]


class Trickle:
    """Stands in for a socket that has these bytes to give, in pieces of any size."""

    def __init__(self, data, rng):
        self.data, self.rng = data, rng
        self.fate = None
        self.has_ended = False
        self.longest = rng.choice([1, 7, 100, 1 << 20])

    def recv(self, size):
        size = min(size, self.rng.randint(1, self.longest))
        piece, self.data = self.data[:size], self.data[size:]
        self.has_ended = not piece
        return piece

    def recv_into(self, into):
        piece = self.recv(len(into))
        into[: len(piece)] = piece
        return len(piece)

    def close(self):
        self.fate = "closed"

    def keep(self):
        self.fate = "kept"


@dataclass
class Sample:
    head: bytes
    framed: bytes
    body: bytes
    closes: bool


def in_chunks(body, rng):
    framed = b""
    while body:
        size = rng.randint(1, len(body))
        line = rng.choice([b"%x", b"%X", b"00%x", b"%x;name=value"]) % size
        framed, body = framed + line + b"\r\n" + body[:size] + b"\r\n", body[size:]
    return framed + b"0\r\n" + rng.choice([b"", b"Trailer: 1\r\n"]) + b"\r\n"


def draw(rng, framing):
    words = [b"\r\n", b"\r\n\r\n", b"0\r\n", b"HTTP/1.1 200 OK", b"\xff\x00", b"numbers"]
    body = b"".join(rng.choices(words, k=rng.randint(framing == "close", 12)))
    closes = rng.random() < 0.3
    lines = [b'ETag:  "a: b" ', b"X-Empty:", b"X-Text: \xe9\x85"] + [b"Connection: Close"] * closes
    lines += {
        "length": [b"Content-Length: %d" % len(body)],
        "chunks": [b"Transfer-Encoding: chunked", *[b"Content-Length: 1"] * rng.randint(0, 1)],
        "close": [],
    }[framing]
    rng.shuffle(lines)
    lines = [line.lower() if rng.random() < 0.5 else line for line in lines]
    interim = rng.choices(
        [b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 x\r\nA: b\r\n\r\n"], k=2
    )
    head = b"".join(interim[: rng.randint(0, 2)])
    head += rng.choice([b"\r\n", b"\n"]).join([b"HTTP/1.1 206 Partial Content", *lines, b"", b""])
    framed = in_chunks(body, rng) if framing == "chunks" else body
    return Sample(head, framed, body, closes or framing == "close")


def opened(connection):
    reply = Reply(connection, "here", Trickle.keep)
    reply.read_head()
    return reply


def read_somehow(reply, length, rng):
    """The body, by a mix of all the ways to read one that is known to have that length."""
    body = b""
    while len(body) < length and rng.random() < 0.8:
        into = bytearray(rng.randint(0, length - len(body)))
        if rng.random() < 0.5:
            assert reply.readinto(memoryview(into)) == len(into)
            body += into
        else:
            body += reply.read(len(into))
    return body + reply.read(rng.choice([None, length + 1]))


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_reply_is_the_same_however_it_is_split(framing):
    for seed in range(300):
        rng = random.Random(seed)
        sample = draw(rng, framing)
        connection = Trickle(sample.head + sample.framed, rng)
        with opened(connection) as reply:
            assert read_somehow(reply, len(sample.body), rng) == sample.body, seed
        assert reply.status == 206
        assert [reply.headers[name] for name in ("ETag", "X-Empty", "A")] == ['"a: b"', "", None]
        assert connection.fate == ("closed" if sample.closes else "kept"), seed
        # On a real socket that stays open, a read past the reply's end would hang.
        assert (connection.data, connection.has_ended) == (b"", framing == "close"), seed


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_reply_that_is_cut_off_anywhere_never_passes_for_whole(framing):
    for seed in range(12):
        rng = random.Random(seed)
        sample = draw(rng, framing)
        whole = sample.head + sample.framed
        for length in range(len(whole)):
            connection = Trickle(whole[:length], rng)
            with pytest.raises(ConnectionError), opened(connection) as reply:
                if framing == "close":  # Only the reader can know how long such a body should be.
                    reply.readinto(memoryview(bytearray(len(sample.body))))
                else:
                    read_somehow(reply, len(sample.body), rng)
            assert connection.fate != "kept", (seed, length)


def test_a_garbled_reply_raises_nothing_but_a_connection_error():
    refused = 0
    for seed in range(1500):
        rng = random.Random(seed)
        sample = draw(rng, rng.choice(FRAMINGS))
        data = bytearray(sample.head + sample.framed)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.choice([b"", b"-", b"\n", b"\xb2", b"9" * 30])
        refused += 1
        with suppress(ConnectionError), opened(Trickle(bytes(data), rng)) as reply:
            assert len(reply.read()) < len(data)
            refused -= 1
    assert 0 < refused < 1500


@pytest.mark.parametrize(
    "data",
    [
        b"SSH-2.0-server\r\n",
        b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 20_000,
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1" * 100_000,
    ],
    ids=lambda data: repr(data[-30:]),
)
def test_nonsense_is_refused_without_waiting_for_more(data):
    connection = Trickle(data, random.Random(0))
    connection.longest = 1 << 20
    with pytest.raises(ConnectionError):
        opened(connection).read()
    assert not connection.has_ended


@pytest.mark.parametrize(
    ("data", "fate"),
    [
        (b"HTTP/1.1 204 No Content\r\n\r\n", "kept"),
        (b"HTTP/1.0 204 No Content\r\n\r\n", "closed"),
        (b"HTTP/1.1 204 No Content\r\n\r\nmore", "closed"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nunread", "closed"),
    ],
)
def test_a_connection_is_kept_only_if_the_next_reply_would_start_it(data, fate):
    connection = Trickle(data, random.Random(0))
    connection.longest = 1 << 20
    with opened(connection):
        pass
    assert connection.fate == fate


def test_a_body_that_is_shorter_than_its_destination():
    data = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nab"
    with pytest.raises(numd.ConnectionFailed, match="broke off"):
        opened(Trickle(data, random.Random(0))).readinto(memoryview(bytearray(2)))
