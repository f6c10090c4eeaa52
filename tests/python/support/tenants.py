"""A daemon with a config, and requests that show their every byte."""

import json
import os
import secrets
import signal
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse
from typing import NamedTuple
from urllib.parse import urlsplit

import numd
import pytest
from daemons import PATIENCE_SECONDS
from snapshot_files import await_log

TOKENS = {name: secrets.token_hex(16) for name in ("a", "b", "ops", "watcher")}
CLIENTS = {
    "a": {"token": TOKENS["a"]},
    "b": {"token": TOKENS["b"]},
    "ops": {"token": TOKENS["ops"], "admin": True},
    "watcher": {"token": TOKENS["watcher"], "monitor": True},
}


def eventually(condition, seconds=PATIENCE_SECONDS / 4):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]}"} if name else {}


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return self.json["error"]["code"]


def answer_of(response):
    return Answer(response.status, dict(response.headers), response.read())


def read_answer(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return answer_of(response)


def has_ended(connection):
    """Whether the daemon has hung up. What it sent before that is dropped."""
    connection.setblocking(False)
    try:
        while connection.recv(1 << 20):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    finally:
        connection.settimeout(PATIENCE_SECONDS)
    return True


class Box:
    """`who` is a name in TOKENS, or None for a caller without one."""

    def __init__(self, daemon, config, log, cleanup):
        self.daemon, self.config, self.log, self._cleanup = daemon, config, log, cleanup

    @property
    def address(self):
        return "127.0.0.1", urlsplit(self.daemon.url).port

    def client(self, who, **settings):
        client = numd.Client(self.daemon.url, token=TOKENS[who], **settings)
        return self._cleanup.enter_context(client)

    def ask(self, who, method, path, body=None, headers=None):
        if not isinstance(body, bytes | None):
            body = json.dumps(body)
        with closing(HTTPConnection(*self.address, timeout=PATIENCE_SECONDS)) as connection:
            connection.request(method, path, body, bearer(who) | (headers or {}))
            return answer_of(connection.getresponse())

    def connect(self):
        connection = self._cleanup.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(self.address)
        return connection

    def begin(self, who, method, path, length=0, headers=None, connection=None):
        """Sends a request's head, and leaves its body and its reply to the caller."""
        connection = connection or self.connect()
        fields = {"Host": "localhost", "Content-Length": length} | bearer(who) | (headers or {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode())
        return connection

    def holdings(self):
        listed = self.ask("ops", "GET", "/v1/clients").json["clients"]
        return {each["name"]: each for each in listed}

    def reload(self, clients):
        """Rewrites the config, from text or a dict of clients, and gives what the daemon logs."""
        text = clients if isinstance(clients, str) else json.dumps({"clients": clients})
        self.config.write_text(text)
        self.log.readouterr()
        os.kill(self.daemon.pid, signal.SIGHUP)
        return await_log(self.log, str(self.config))


@pytest.fixture(name="start_box")
def start_box_fixture(capfd, start_daemon, tmp_path):
    """start_box(*flags, clients=CLIENTS) gives a Box that lasts for this test."""
    with ExitStack() as cleanup:

        def start(*flags, clients=CLIENTS, **settings):
            config = tmp_path / "config.json"
            config.write_text(json.dumps({"clients": clients}))
            return Box(start_daemon("--config", config, *flags, **settings), config, capfd, cleanup)

        yield start
