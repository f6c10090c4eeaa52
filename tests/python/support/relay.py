"""Stands between a client and the test's daemon, and breaks connections on request."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    """Each fault strikes once, on the first request whose line holds the given text."""

    def __init__(self, daemon, tls=None):
        self.requests = []
        self.accepted = 0
        self.before_request = lambda head: None
        self.is_down = False
        self._daemon = ("127.0.0.1", int(daemon.url.rpartition(":")[2]))
        self._tls = tls
        self._fault = None
        self._lock = threading.Lock()
        self._open = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_reply(self, text, after=0):
        self._fault = (text, {"reply": after})

    def cut_request(self, text, after):
        self._fault = (text, {"request": after})

    def hang_up(self):
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def count(self, text):
        return sum(text in line for line in self.requests)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.is_down:
                    near.close()
                    continue
                self.accepted += 1
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError):
            if self._tls:
                near = self._tls.wrap_socket(near, server_side=True)
            self._open.append(near)
            with near, socket.create_connection(self._daemon) as far:
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._forward(near, far)

    def _forward(self, near, far):
        allowed = {}
        while True:
            source = select.select([near, far], [], [])[0][0]
            data = source.recv(1 << 20)
            if source is near and b" HTTP/1.1\r\nHost: " in data[:4096]:
                allowed = self._note_request(data.partition(b"\r\n\r\n")[0].decode())
            way, destination = ("request", far) if source is near else ("reply", near)
            room = allowed.get(way, len(data))
            destination.sendall(data[:room])
            if not data or room < len(data):
                return
            if way in allowed:
                allowed[way] -= len(data)

    def _note_request(self, head):
        line = head.partition("\r\n")[0]
        self.requests.append(line)
        self.before_request(head)
        with self._lock:
            if not self._fault or self._fault[0] not in line:
                return {}
            (_, allowed), self._fault = self._fault, None
            return allowed
