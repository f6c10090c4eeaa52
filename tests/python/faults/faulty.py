"""Drives numd-faulty, the daemon with hooks that tests/faults builds."""

import json
import mmap
import os
import re
import secrets
import socket
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

PATIENCE_SECONDS = 60
SAFETENSORS = {"Accept": "application/x-safetensors"}


def without_ids(data):
    """Ids, tickets, checksums, ports and these tests' clients differ from run to run."""
    return re.sub(rb"[0-9a-f]{16,}", lambda found: b"#" * len(found[0]), data)


# What a run's description says of time, and of work that goes on in the background.
UNSETTLED = {"idle", "age", "steps_per_second", "host_bytes", "disk_bytes", "bytes", "error"}
UNSETTLED |= {"disk_due", "memory", "disk"}


def settled(members):
    return {key: value for key, value in members.items() if key not in UNSETTLED}


@dataclass(frozen=True)
class Request:
    line: str  # such as "GET /v1/info"; {client} and {job} are filled in
    body: bytes | dict | list | None = None
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    status: int  # 0 if the connection was closed instead
    body: bytes = b""

    def json(self):
        return json.loads(self.body)

    def comparable(self):
        if self.body.startswith(b"# HELP"):  # of metrics, only the families stay the same
            return self.status, re.findall(rb"^# TYPE .*", self.body, re.MULTILINE)
        if self.body.startswith(b"{") and b'"idle": ' in self.body:
            return self.status, json.loads(self.body, object_hook=settled)
        return self.status, without_ids(self.body)


class Line:
    """A connection to the daemon, and so one thread of it. http.client would take most of the
    tests' time."""

    def __init__(self, url):
        self.url = url
        self.stream = None
        self.client = "default"
        self.job = ""

    def close(self):
        if self.stream:
            with suppress(ConnectionError):
                self.stream.close()
        self.stream = None

    def _exchange(self, message):
        if not self.stream:
            address = urlsplit(self.url)
            with socket.create_connection((address.hostname, address.port)) as connection:
                connection.settimeout(PATIENCE_SECONDS)
                self.stream = connection.makefile("rwb")
        self.stream.write(message)
        self.stream.flush()
        head = b""
        while (line := self.stream.readline()) != b"\r\n":
            if not line:
                raise ConnectionResetError
            head += line
        length = re.search(rb"Content-Length: (\d+)", head)
        body = self.stream.read(int(length[1])) if length else b""
        if b"Connection: close" in head:
            self.close()
        return Reply(int(head.split()[1]), body)

    def send(self, request):
        body = request.body or b""
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        headers = {"Host": "localhost", "X-Numd-Client": self.client, "Content-Length": len(body)}
        lines = [request.line.format(client=self.client, job=self.job) + " HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in (headers | request.headers).items()]
        try:
            return self._exchange("\r\n".join([*lines, "", ""]).encode() + body)
        except ConnectionError:
            self.close()
            return Reply(0)

    def expect(self, *request):
        """Sends a Request, or the makings of one, which must succeed."""
        request = request[0] if isinstance(request[0], Request) else Request(*request)
        reply = self.send(request)
        assert 200 <= reply.status < 300, f"{request.line}: {reply}"
        return reply


def read_mapping(grant):
    """All the memory behind a ticket, not only the buffer's part; or the refusal."""
    with socket.socket(socket.AF_UNIX) as map_socket:
        map_socket.settimeout(PATIENCE_SECONDS)
        map_socket.connect(re.sub("^@", "\0", grant["socket"]))
        map_socket.sendall(grant["ticket"].encode() + b"\n")
        answer, descriptors, _, _ = socket.recv_fds(map_socket, 1024, 1)
    if not descriptors:
        return Reply(507, json.dumps({"error": {"message": answer.decode()}}).encode())
    with open(descriptors[0], "rb") as memory:
        if not stat.S_ISREG(os.fstat(memory.fileno()).st_mode):
            return Reply(200)  # only the driver can map a card's memory
        with mmap.mmap(memory.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            return Reply(200, mapped[:].rstrip(b"\0"))


class Rig:
    """A daemon, a victim's connection whose calls can fail, and a watcher's whose calls cannot."""

    def __init__(self, daemon, folder):
        self.daemon = daemon
        self.folder = Path(folder)
        self.victim, self.watcher = Line(daemon.url), Line(daemon.url)
        self.arm(0)

    def close(self):
        self.victim.close()
        self.watcher.close()

    def arm(self, number, lasting=False):
        """Gives the name of the function that failed first since the last time, or ""."""
        return self.watcher.expect(f"POST /test/arm?at={number}&lasting={lasting}").json()

    def begin(self, case):
        """A new client, so that what is made at first use is made again."""
        self.victim.client = self.watcher.client = secrets.token_hex(8)
        for request in case.setup:
            self.prepare(request)

    def prepare(self, request):
        reply = self.watcher.expect(request)
        if reply.status == 202:
            self.victim.job = self.watcher.job = reply.json()["job"]

    def end(self):
        assert self.watcher.send(Request("DELETE /v1/clients/{client}")).status in (204, 404)

    def call(self, case):
        """The outcome of a case's request, followed through a job or a mapping."""
        reply = self.victim.send(case.request)
        if reply.status == 202:
            job = reply.json()["job"]
            reply = self.watcher.send(Request(f"GET /v1/jobs/{job}?wait={PATIENCE_SECONDS}"))
            self.watcher.expect(f"DELETE /v1/jobs/{job}")
        if reply.status == 200 and "view=map" in case.request.line:
            reply = read_mapping(reply.json())
        return reply

    def files(self):
        """A checkpoint's serial number is left out, since attempts that fail use some up. Of the
        folders only a rank's says anything."""
        found = {}
        for path in self.folder.rglob("*"):
            name = re.sub(r"-\d+-", "-", str(path.relative_to(self.folder)))
            if path.is_file() or "@" in path.name:
                found[without_ids(name.encode())] = path.read_bytes() if path.is_file() else b""
        return found

    def remove_partial_files(self):
        """As the next start would. They stay when removing them fails too."""
        for path in self.folder.rglob("*partial"):
            path.unlink(missing_ok=True)

    def holdings(self, case):
        """All that the client can see of what it holds, and its files."""
        lines = ["GET /v1/buffers?prefix=", *case.watch]
        replies = [self.watcher.send(Request(line, None, SAFETENSORS)) for line in lines]
        files = {name: without_ids(data) for name, data in self.files().items()}
        return [reply.comparable() for reply in replies], files

    def ledger(self):
        """The daemon's accounts, its blocks on the device, and its descriptors."""
        if not self.victim.stream:
            self.victim.expect("GET /healthz")
        ledger = self.watcher.expect("GET /test/ledger").json()
        return ledger | {"descriptors": len(os.listdir(f"/proc/{self.daemon.process.pid}/fd"))}

    def await_ledger(self, wanted):
        """A connection's thread may still be tidying up after its reply."""
        give_up = time.monotonic() + 10
        while (found := self.ledger()) != wanted and time.monotonic() < give_up:
            time.sleep(0.001)
        assert found == wanted
