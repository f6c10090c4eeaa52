"""Snapshot files as the documentation describes them, and daemons that keep them."""

import ctypes
import json
import os
import time
from contextlib import closing
from http.client import HTTPConnection

import numd
import pytest

DIGITS = slice(37, 53)
STDERR = 2


def path_of(folder, client):
    stem = "".join(f"+{letter.lower()}" if letter.isupper() else letter for letter in client)
    return folder / f"{stem}.snapshot.safetensors"


def checksum_of(file):
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64
    blanked = bytearray(file)
    blanked[DIGITS] = b"0" * 16
    return f"{xxh3(bytes(blanked), len(blanked)):016x}"


def split(file):
    """Its header and its data."""
    end = 8 + int.from_bytes(file[:8], "little")
    return json.loads(file[8:end]), bytearray(file[end:])


def seal(header, data):
    """A file of those, with a checksum that matches."""
    text = json.dumps(header, separators=(",", ":")).encode()
    file = bytearray(len(text).to_bytes(8, "little") + text + data)
    file[DIGITS] = checksum_of(file).encode()
    return bytes(file)


def crash(daemon, *clients):
    """Kills the daemon and starts it again."""
    daemon.kill()
    daemon.start()
    for client in clients:
        client.accept_restart()


def refusal_of(daemon, name):
    with daemon.client(name) as client, pytest.raises(numd.Unavailable) as refused:
        client.buffers()
    return str(refused.value)


def status_of(daemon, method, target, headers=None):
    with closing(HTTPConnection(daemon.url.removeprefix("http://"))) as connection:
        connection.request(method, target, headers=headers or {})
        return connection.getresponse().status


def await_log(capfd, words):
    """Gives all that has been logged, once that holds the words.

    It polls the captured file itself, since readouterr loses what is written while it runs.
    """

    def logged():
        return os.pread(STDERR, os.fstat(STDERR).st_size, 0).decode()

    wait_until(lambda: words in logged())
    return capfd.readouterr().err


def wait_until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)
