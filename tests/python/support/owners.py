"""An owner that uses the routes of runs by hand, as a client in another language would."""

import json
import secrets
import select
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import numpy as np
from daemons import PATIENCE_SECONDS
from safetensors.numpy import load, save
from snapshot_files import wait_until
from tenants import answer_of

HOST, PROCESS = "bench-7", 4242


def weights_at(step, size=1000):
    return np.arange(size, dtype=np.float32) + step


class Owner:
    def __init__(self, daemon, client="alice", headers=None):
        self.daemon, self.client, self.id = daemon, client, secrets.token_hex(8)
        self.headers = {"X-Numd-Client": client, "X-Numd-Owner": self.id} | (headers or {})
        self.held = None
        self.renew()

    def send(self, method, path, body=None, **query):
        """The connection, on which the reply is still to be read."""
        query = {k: json.dumps(v) if isinstance(v, bool) else v for k, v in query.items()}
        address = self.daemon.url.removeprefix("http://")
        connection = HTTPConnection(address, timeout=PATIENCE_SECONDS)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, f"/v1/{path}?{urlencode(query)}", body, self.headers)
        return connection

    def ask(self, method, path, body=None, **query):
        with closing(self.send(method, path, body, **query)) as connection:
            return answer_of(connection.getresponse())

    def expect(self, method, path, body=None, **query):
        answer = self.ask(method, path, body, **query)
        assert answer.status < 300, answer
        return answer

    def renew(self):
        with closing(self.send("PUT", f"owners/{self.id}", host=HOST, process=PROCESS)) as sent:
            reply = sent.getresponse()
            assert reply.status == 200, reply.read()
            self.instance = reply.headers["X-Numd-Instance"]

    def hold(self, **more):
        """Opens a held request, and returns once the daemon has it, which is when it lets go of
        the one before."""
        query = {"host": HOST, "process": PROCESS, "wait": True, **more}
        both = [self.send("PUT", f"owners/{self.id}", **query) for _ in range(2)]
        wait_until(lambda: any(map(is_answered, both)))
        answered, self.held = sorted(both, key=is_answered, reverse=True)
        answered.close()

    def die(self):
        self.held.close()

    def leave(self):
        self.expect("DELETE", f"owners/{self.id}")

    def open(self, name="run", body=None, **query):
        self.expect("PUT", f"runs/{name}", body, **query)
        return self

    def try_take(self, step, name="run", size=1000, tensors=None, metadata=None, **query):
        tensors = {"model/w": weights_at(step, size)} if tensors is None else tensors
        metadata = {
            k: v if isinstance(v, str) else json.dumps(v) for k, v in (metadata or {}).items()
        }
        body = save(tensors, metadata or None)
        return self.ask("POST", f"runs/{name}/checkpoints", body, step=step, **query)

    def take(self, step, name="run", **keywords):
        answer = self.try_take(step, name, **keywords)
        assert answer.status == 200, answer

    def describe(self, name="run", **query):
        return self.expect("GET", f"runs/{name}", **query).json

    def steps(self, name="run", where=None, **query):
        """The steps that are kept, or those that are in "memory" or on the "disk"."""
        kept = self.describe(name, **query)["checkpoints"]
        return [each["step"] for each in kept if not where or each[where]]

    def flush(self):
        self.expect("POST", "snapshots")

    def export(self, name="run", **query):
        return load(self.expect("GET", f"runs/{name}/checkpoint", **query).body)

    def has_weights(self, step, name="run", size=1000, **query):
        found = self.export(name, step=step, **query)["model/w"]
        return np.array_equal(found, weights_at(step, size))

    def listing(self):
        return {each["name"]: each for each in self.expect("GET", "runs").json["runs"]}


def is_answered(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])
