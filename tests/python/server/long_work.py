"""Work that keeps a client's turn for as long as a test needs, and is asked for without a body."""

import json
from contextlib import closing
from http.client import HTTPConnection

from snapshot_files import wait_until

ASYNC = {"Prefer": "respond-async"}
PRODUCT = "/v1/ops/spmm?rows=@indices&columns=@indices&values=@values&b=@b&out_rows=1"


def ask(client, method, target, headers=None):
    """Gives the status and the JSON of the reply, if it has any."""
    with closing(HTTPConnection(client.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(
            method, target, headers={"X-Numd-Client": client.name, **(headers or {})}
        )
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read() or "null")


def store_operands(client, count):
    """PRODUCT then takes count multiplications for each of a million columns."""
    client.zeros("indices", count, "i32")
    client.zeros("values", count, "f32")
    client.zeros("b", (1, 1 << 20), "f32")


def begin_endless_product(client, query=""):
    """Gives its job. It runs for many minutes on a CPU, and for many seconds on a card."""
    store_operands(client, 1 << (22 if client.info()["backend"] == "cpu" else 25))
    idle = client.info()["memory_used"]
    status, reply = ask(client, "POST", PRODUCT + query, ASYNC)
    assert status == 202
    wait_until(lambda: client.info()["memory_used"] > idle)
    return reply["job"]
