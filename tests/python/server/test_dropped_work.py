"""Work that nobody wants any more is not begun, unless it changes something."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from long_work import ASYNC, PRODUCT, ask, store_operands
from snapshot_files import wait_until

pytestmark = pytest.mark.large

SMALL = "/v1/ops/cholesky?a=@a"
ENDLESS = "/v1/ops/spmm?rows=@many&columns=@many&values=@many&b=@b&out_rows=1"
STEP = "/v1/optimizers/run/step"


def gauge(client, name):
    with urlopen(f"{client.url}/metrics") as reply:
        text = reply.read().decode()
    return float(re.search(rf'^numd_{name}{{client="{client.name}"}} (\S+)', text, re.M)[1])


def submit(client, target):
    status, reply = ask(client, "POST", target, ASYNC)
    assert status == 202
    return reply["job"]


@pytest.fixture
def held_up(start_daemon):
    """A client whose turn is taken for a second or more. ENDLESS takes it for minutes."""
    daemon = start_daemon()
    client = daemon.client()
    count = 1 << (14 if daemon.backend == "cpu" else 21)
    store_operands(client, count)
    client.zeros("many", count << 7, "i8")
    client.put("a", [[4.0]])
    client.put("w.grad", [1], dtype="f32")
    client.define_optimizer("run", "sgd", [client.zeros("w", 1, "f32")], lr=1)
    idle = client.info()["memory_used"]
    submit(client, PRODUCT + "&store.y=y")
    wait_until(lambda: client.info()["memory_used"] > idle)
    yield client
    daemon.kill()


def test_a_deleted_job_is_dropped_unless_it_stores_or_steps(held_up):
    jobs = [submit(held_up, target) for target in (ENDLESS, SMALL + "&store.factor=f", STEP)]
    for job in jobs:
        assert ask(held_up, "DELETE", f"/v1/jobs/{job}")[0] == 204
    wait_until(lambda: gauge(held_up, "queue_depth") == 0)
    assert (held_up.get("f"), held_up.get("w")) == ([[2]], [-1])


def test_a_call_whose_caller_has_left_is_dropped_unless_it_stores_or_steps(held_up):
    for waiting, target in enumerate((SMALL + "&store.factor=f", STEP, ENDLESS), 2):
        with socket.create_connection(("127.0.0.1", urlsplit(held_up.url).port)) as connection:
            head = f"POST {target} HTTP/1.1\r\nHost: localhost\r\nX-Numd-Client: {held_up.name}"
            connection.sendall(f"{head}\r\n\r\n".encode())
            wait_until(lambda waiting=waiting: gauge(held_up, "queue_depth") == waiting)
    wait_until(lambda: gauge(held_up, "queue_depth") == 0)
    assert (held_up.get("f"), held_up.get("w")) == ([[2]], [-1])


def test_an_admins_delete_waits_only_for_what_changes_something(held_up):
    for target in (ENDLESS, SMALL + "&store.factor=f"):
        submit(held_up, target)
    with ThreadPoolExecutor() as pool:
        dropped, stepped = (pool.submit(ask, held_up, "POST", each) for each in (ENDLESS, STEP))
        wait_until(lambda: gauge(held_up, "queue_depth") == 5)
        assert ask(held_up, "DELETE", f"/v1/clients/{held_up.name}")[0] == 204
    status, reply = dropped.result()
    assert status == 409 and "an admin deleted" in reply["error"]["message"]
    assert stepped.result()[1]["applied"]
    assert held_up.buffers() == [] and held_up.info()["memory_used"] == 0
