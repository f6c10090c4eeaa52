"""What the benchmarks share: their common flags, the daemon, and clocks.

Importing this puts the client's source on the path.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "clients/python/src"))

import numd.torch  # noqa: E402


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--numd", type=Path, default=ROOT / "build/numd", help="the daemon's program"
    )
    parser.add_argument(
        "--backend", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    return parser


@contextmanager
def daemon_process(
    options: argparse.Namespace, *flags: str
) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Starts numd and yields the process and its URL."""
    command = [options.numd, "--listen", "127.0.0.1:0", "--backend", options.backend]
    command += ["--state-dir", "none", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline()
            if not (url := re.search(r"http://\S+", ready)):
                sys.exit(f"{options.numd} did not start")
            print(f"{ready.strip()}; torch {torch.__version__}")
            yield process, url[0]
        finally:
            process.terminate()


@contextmanager
def daemon(options: argparse.Namespace) -> Iterator[numd.Client]:
    """Starts numd and yields a client of it."""
    with daemon_process(options) as (_, url), numd.Client(url, client="default") as client:
        yield client


def milliseconds(work: Callable[[], Any], device: str) -> tuple[float, Any]:
    """Returns the time that `work` takes, from an idle device to an idle device, and its result."""
    wait = getattr(torch, device).synchronize
    wait()
    begin = time.perf_counter()
    result = work()
    wait()
    return 1e3 * (time.perf_counter() - begin), result


class RawSocket:
    """A kept connection to a daemon, for the default client, with no HTTP library in the way."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self._host = address.netloc
        self._socket = socket.create_connection((address.hostname, address.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self._socket.close()

    def encode(self, target: str, body: object = None, method: str = "POST") -> bytes:
        """A body that is not bytes is sent as JSON."""
        if not isinstance(body, bytes):
            body = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._host}\r\nContent-Length: {len(body)}"
        return f"{head}\r\n\r\n".encode() + body

    def exchange(self, request: bytes) -> bytes:
        """Sends what `encode` gave, and returns the head of the reply. A refusal raises."""
        self._socket.sendall(request)
        reply = self._receive()
        while b"\r\n\r\n" not in reply:
            reply += self._receive()
        head, _, body = reply.partition(b"\r\n\r\n")
        length = int(re.search(rb"Content-Length: (\d+)", head)[1])
        while len(body) < length:
            body += self._receive()
        if not head.startswith(b"HTTP/1.1 2"):
            raise RuntimeError(body.decode())
        return head

    def daemon_milliseconds(self, request: bytes) -> float:
        """Makes the request, and returns the daemon's own time for it, which leaves out HTTP."""
        return float(re.search(rb"device;dur=([\d.]+)", self.exchange(request))[1])

    def _receive(self) -> bytes:
        if not (piece := self._socket.recv(1 << 16)):
            raise ConnectionError("the daemon closed the connection")
        return piece


def transformer_shapes(layers: int, width: int) -> list[tuple[int, ...]]:
    """The parameters of GPT-2's blocks, which have about 12 width² weights each."""
    block: list[tuple[int, ...]] = [(width,)] * 4
    for rows, columns in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(rows * width, columns * width), (columns * width,)]
    return block * layers
