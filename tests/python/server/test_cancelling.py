"""A running op stops when it is cancelled, and then changes nothing. Each op here would take many
minutes, so a test in which it ran on would time out."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from long_work import ASYNC, PRODUCT, ask, begin_endless_product, store_endless_operands
from snapshot_files import wait_until

pytestmark = pytest.mark.large


@pytest.fixture
def own(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    client.put("y", [7.0])
    client.daemon = daemon
    yield client
    if daemon.process:
        daemon.kill()


def cancel(client, job):
    with closing(HTTPConnection(client.url.removeprefix("http://"))) as connection:
        connection.request(
            "DELETE", f"/v1/jobs/{job}?cancel=true", headers={"X-Numd-Client": client.name}
        )
        reply = connection.getresponse()
        assert reply.status == 204
        return json.loads(reply.headers["X-Numd-Cancelled"])


def await_growth(client, idle):
    wait_until(lambda: client.info()["memory_used"] > idle)


def test_deleting_its_job_cancels_an_op_that_stores_nothing(own):
    job = begin_endless_product(own)
    assert ask(own, "DELETE", f"/v1/jobs/{job}")[0] == 204
    assert ask(own, "POST", "/v1/sync") == (200, {"failed": []})


def test_an_op_that_stores_is_cancelled_only_when_asked(own):
    job = begin_endless_product(own, "&store.y=y")
    assert cancel(own, job)
    assert own.get("y") == [7]
    assert own.info()["memory_used"] == sum(buffer.nbytes for buffer in own.buffers())


def test_cancelling_says_whether_it_was_in_time(own):
    own.put("y.grad", [1.0], dtype="f32")
    own.define_optimizer("run", "sgd", [own.put("y", [7.0], dtype="f32")], lr=1)
    taken = ask(own, "POST", "/v1/optimizers/run/step", ASYNC)[1]["job"]
    running = begin_endless_product(own)
    queued = ask(own, "POST", "/v1/optimizers/run/step", ASYNC)[1]["job"]
    assert [cancel(own, job) for job in (taken, queued, running)] == [False, True, True]
    assert own.get("y") == [6]


@pytest.mark.parametrize(
    ("query", "header"), [("", ""), ("&store.y=y", "\r\nPrefer: cancel-on-disconnect")]
)
def test_a_caller_that_leaves_cancels_its_op(own, query, header):
    idle = store_endless_operands(own)
    with socket.create_connection(("127.0.0.1", urlsplit(own.url).port)) as connection:
        head = f"POST {PRODUCT}{query} HTTP/1.1\r\nHost: localhost\r\nX-Numd-Client: {own.name}"
        connection.sendall(f"{head}{header}\r\n\r\n".encode())
        await_growth(own, idle)
    assert ask(own, "POST", "/v1/sync")[0] == 200
    wait_until(lambda: own.info()["memory_used"] == idle)


def test_an_admins_delete_cancels_an_op_that_stores(own):
    idle = store_endless_operands(own)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask, own, "POST", PRODUCT + "&store.y=y")
        await_growth(own, idle)
        assert ask(own, "DELETE", f"/v1/clients/{own.name}")[0] == 204
    status, reply = asked.result()
    assert status == 409 and "an admin deleted" in reply["error"]["message"]


def test_a_stop_cancels_an_op_that_stores_nothing(own):
    idle = store_endless_operands(own)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask, own, "POST", PRODUCT)
        await_growth(own, idle)
        own.daemon.stop()
    status, reply = asked.result()
    assert status == 503 and "the daemon is stopping" in reply["error"]["message"]


def test_a_program_is_cancelled_as_a_whole(own):
    idle = store_endless_operands(own)
    lists = {key: {"buffer": "indices"} for key in ("rows", "columns", "values")}
    product = {"op": "spmm", **lists, "b": {"buffer": "b"}, "out_rows": 1}
    program = {
        "calls": [{"op": "fill", "out_shape": [], "as": "x"}, *[product] * 50],
        "store": {"x": "y"},
    }
    job = ask(own, "POST", "/v1/programs", ASYNC, json.dumps(program))[1]["job"]
    await_growth(own, idle)
    assert cancel(own, job)
    assert own.get("y") == [7]
