"""Work that keeps a client's turn for as long as a test needs, and is asked for without a body."""

import json
from contextlib import closing
from http.client import HTTPConnection

from snapshot_files import wait_until

ASYNC = {"Prefer": "respond-async"}
PRODUCT = "/v1/ops/spmm?rows=@indices&columns=@indices&values=@values&b=@b&out_rows=1"


def ask(client, method, target, headers=None, body=None):
    """Gives the status and the JSON of the reply, if it has any."""
    with closing(HTTPConnection(client.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(method, target, body, {"X-Numd-Client": client.name, **(headers or {})})
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read() or "null")


def store_operands(client, count):
    """PRODUCT then takes count multiplications for each of a million columns."""
    client.zeros("indices", count, "i32")
    client.zeros("values", count, "f32")
    client.zeros("b", (1, 1 << 20), "f32")


def store_endless_operands(client):
    """PRODUCT then runs for many minutes. Gives the memory that the client uses until it begins."""
    store_operands(client, 1 << (22 if client.info()["backend"] == "cpu" else 28))
    return client.info()["memory_used"]


def begin_endless_product(client, query=""):
    """Gives its job."""
    idle = store_endless_operands(client)
    status, reply = ask(client, "POST", PRODUCT + query, ASYNC)
    assert status == 202
    wait_until(lambda: client.info()["memory_used"] > idle)
    return reply["job"]
