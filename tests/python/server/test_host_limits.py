"""However clients behave, the process keeps within its memory and its descriptors, and answers."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection

import numd
import numpy as np
import pytest
from daemons import BUILD, PATIENCE_SECONDS, WRAPPER
from snapshot_files import path_of
from tenants import CLIENTS, eventually, read_answer, start_box_fixture  # noqa: F401

pytestmark = pytest.mark.large

MIB = 1 << 20
LIMITS = ("--memory", "128MiB", "--host-memory", "64MiB")
ALLOWED_GROWTH = (128 + 64 + 64) * MIB
ASYNC = {"Prefer": "respond-async"}
SMALL_TENANT = CLIENTS | {"a": CLIENTS["a"] | {"memory": "1MiB"}}
MANY_GROUPS = {"algorithm": "adamw", "groups": [{"params": []}] * 16383}


@pytest.fixture
def start_bounded(start_box):
    """As start_box, under LIMITS. At the end of the test its peak must have been within them."""
    if WRAPPER or b"san.so" in subprocess.check_output(["ldd", BUILD / "numd"]):
        pytest.skip("the daemon's memory is not its own")
    started = []

    def start(*flags, **settings):
        box = start_box(*LIMITS, *flags, **settings)
        box.resting = box.daemon.memory()
        started.append(box)
        return box

    yield start
    for box in started:
        assert box.daemon.memory("VmHWM") - box.resting <= ALLOWED_GROWTH


def define_groups(box, number):
    box.client("a").zeros(f"w{number}", 1, "f32")
    groups = [{"params": [f"w{number}"]}, *MANY_GROUPS["groups"]]
    return box.ask("a", "PUT", f"/v1/optimizers/o{number}", MANY_GROUPS | {"groups": groups})


def fill_with_names(client):
    """Stores empty buffers until their records are refused, and gives how many there are."""
    for count in range(0, 100_000, 500):
        try:
            client.put_many({f"{count + i:0255}": np.empty(0) for i in range(500)})
        except numd.QuotaExceeded as refusal:
            assert "--host-memory" in str(refusal)
            return count
    return 100_000


@pytest.mark.parametrize("piece", [8 << 10, 64 << 10, 4 * MIB])
def test_memory_that_tenants_have_freed_goes_back(start_bounded, piece):
    box = start_bounded(clients={})
    with ExitStack() as connected:
        for tenant in range(10):
            client = connected.enter_context(box.daemon.client(f"t{tenant}"))
            block = np.ones(piece, np.uint8)
            client.put_many({f"x{i}": block for i in range(100 * MIB // piece)})
            client.define_pruner("pins-the-arena", 1, 1)
            assert box.ask(None, "DELETE", f"/v1/clients/t{tenant}").status == 204
        eventually(lambda: box.daemon.memory() - box.resting < 32 * MIB)


def test_memory_that_parsing_has_freed_goes_back(start_bounded):
    box = start_bounded(clients={})
    body = json.dumps({"junk": [{}] * 300_000}).encode()
    for tenant in range(16):
        name = {"X-Numd-Client": f"t{tenant}"}
        connection = box.begin(None, "PUT", "/v1/buffers/x", len(body), name)
        connection.sendall(body)
        assert read_answer(connection).status == 400
    eventually(lambda: box.daemon.memory() - box.resting < 32 * MIB)


def test_definitions_are_charged(start_bounded, tmp_path):
    box = start_bounded("--state-dir", tmp_path / "state", clients=SMALL_TENANT)
    answers = [define_groups(box, number) for number in range(40)]
    assert answers[0].status == 201 and answers[-1].code == "quota_exceeded"
    assert "--host-memory" in answers[-1].json["error"]["message"]
    assert box.ask("a", "POST", "/v1/snapshots").status == 200
    assert box.ask("b", "PUT", "/v1/buffers/x", [1]).status == 201

    assert box.ask("a", "DELETE", "/v1/optimizers/o0").status == 204
    assert box.holdings()["a"]["host_memory_used"] < MIB


def test_the_definition_in_a_state_file_is_charged(start_bounded):
    box = start_bounded(clients=SMALL_TENANT)
    definition = json.dumps({"groups": [{}] * 4_000_000}, separators=(",", ":"))
    metadata = {"format": "1", "step": "0", "block_size": "256", "definition": definition}
    header = json.dumps({"__metadata__": metadata}).encode()
    file = len(header).to_bytes(8, "little") + header
    assert box.ask("a", "PUT", "/v1/optimizers/o/state", file).code == "quota_exceeded"


@pytest.mark.parametrize("accept", ["application/json", "application/x-safetensors"])
def test_unread_listings_are_charged(start_bounded, tmp_path, accept):
    box = start_bounded("--state-dir", tmp_path / "state", clients=SMALL_TENANT)
    count = fill_with_names(box.client("a"))
    assert count >= 10_000
    records = box.holdings()["a"]["host_memory_used"]
    unread = [box.begin("a", "GET", "/v1/buffers", headers={"Accept": accept}) for _ in range(100)]
    statuses = [each.recv(12)[-3:] for each in unread]
    assert set(statuses) == {b"200", b"429"}
    assert box.ask("b", "PUT", "/v1/buffers/x", [1]).status == 201

    for each in unread:
        each.close()
    eventually(lambda: box.holdings()["a"]["host_memory_used"] == records)
    assert len(box.client("a").buffers()) == box.client("a").snapshot()["buffers"] == count


def test_unread_downloads_neither_fill_the_host_nor_keep_others_out(start_bounded):
    box = start_bounded(clients={})
    unread = []
    for name in "abcdefghi":
        with box.daemon.client(name) as client:
            client.put("x", np.linspace(0, 1, MIB))
        for _ in range(100):
            connection = box.begin(None, "GET", "/v1/buffers/x", headers={"X-Numd-Client": name})
            if connection.recv(12).endswith(b"200"):
                unread.append(connection)
            else:
                connection.close()
    assert 64 <= len(unread) <= 64 + 8 * 8
    assert box.ask(None, "PUT", "/v1/buffers/x", [1]).status == 201


def test_what_waiting_steps_keep_is_charged(start_bounded):
    box = start_bounded(clients=SMALL_TENANT)
    box.client("a").zeros("w", 1, "f32")
    groups = [{"params": ["w"]}] + [{"params": []}] * 2000
    box.client("a").define_optimizer("run", "sgd", groups=groups, workers=200)
    step = partial(box.ask, "a", "POST", "/v1/optimizers/run/step", headers=ASYNC)
    body = {"step": 1, "groups": [{}] * len(groups), "grads": {"w": [1]}}
    statuses = [step(body | {"worker": worker}).status for worker in range(199)]
    assert statuses[0] == 202 and 429 in statuses


def test_finished_jobs_are_charged(start_bounded):
    clients = CLIENTS | {"a": CLIENTS["a"] | {"host_memory": "1MiB"}}
    box = start_bounded(clients=clients)
    submit = partial(box.ask, "a", "POST", "/v1/ops/cholesky", {"a": [[4]]}, ASYNC)
    answers = [submit() for _ in range(200)]
    assert answers[-1].code == "quota_exceeded"
    assert box.ask("a", "POST", "/v1/ops/cholesky", {"a": [[4]]}).status == 200
    assert box.ask("a", "DELETE", f"/v1/jobs/{answers[0].json['job']}").status == 204
    assert submit().status == 202


def test_a_full_daemon_computes_for_a_newcomer(start_bounded):
    box = start_bounded(clients={})
    for number in range(256):
        with box.daemon.client(f"c{number}") as client:
            client.put("x", [1])
    for number in range(300):
        with box.daemon.client(f"new{number}") as newcomer:
            assert newcomer.cholesky([[4.0]]).tolist() == [[2]]

    ask = partial(box.ask, None, headers={"X-Numd-Client": "newcomer"})
    for request in [
        ("PUT", "/v1/buffers/x", [1]),
        ("PUT", "/v1/pruners/p", {"size": 1, "m": 1}),
        ("POST", "/v1/ops/cholesky", {"a": [[4]], "store": {"factor": "x"}}),
    ]:
        assert "--max-clients" in ask(*request).json["error"]["message"]
    box.daemon.client("c7").delete("x")
    assert ask("PUT", "/v1/buffers/x", [1]).status == 201


def test_a_newcomers_large_call_does_without_temporaries(start_daemon, tmp_path):
    daemon = start_daemon("--max-clients", "1")
    daemon.client("resident").put("x", [1])
    batch = np.broadcast_to(np.eye(8) * 4, (40_000, 8, 8))
    assert np.array_equal(daemon.client("newcomer").cholesky(batch), batch / 2)

    np.save(tmp_path / "a.npy", batch)
    command = [BUILD / "numctl", "--url", daemon.url, "cholesky", "a.npy", "-o", "factor.npy"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert np.array_equal(np.load(tmp_path / "factor.npy"), batch / 2)


def keep_connections(box, count, connected, path="/v1/info"):
    """Each makes one request, as one of many clients. Gives the statuses."""
    statuses = []
    for number in range(count):
        connection = connected.enter_context(closing(HTTPConnection(*box.address, timeout=30)))
        connection.request("GET", path, headers={"X-Numd-Client": f"c{number % 16}"})
        with connection.getresponse() as reply:
            reply.read()
            statuses.append(reply.status)
    return statuses


@pytest.mark.parametrize("path", ["/v1/info", "/healthz"])
def test_idle_connections_keep_within_the_hosts_memory(start_bounded, path):
    box = start_bounded(clients={})
    with ExitStack() as connected:
        assert set(keep_connections(box, 1000, connected, path)) == {200}


@pytest.mark.parametrize("descriptors", [256, 1024])
def test_connections_and_slabs_leave_descriptors_for_probes_and_saves(
    start_box, tmp_path, descriptors
):
    launcher = ("sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh")
    flags = ("--state-dir", tmp_path / "state", "--host-memory", "4GiB", "--memory", "16GiB")
    box = start_box(*flags, clients={}, launcher=launcher)
    assert "to fit the limit on open files" in box.log.readouterr().err
    names = [f"c{number}" for number in range(100)]
    for name in names:
        with box.daemon.client(name) as client:
            client.put("x", [1])

    with ExitStack() as connected:
        hoarder = connected.enter_context(box.daemon.client("hoarder"))
        if box.daemon.backend == "cpu" and descriptors == 256:
            with pytest.raises(numd.OutOfMemory, match="open files"):
                for number in range(descriptors):
                    hoarder.zeros(f"x{number}", 8 * MIB, "u8", mappable=True)
        assert set(keep_connections(box, descriptors, connected)) == {200, 429}
        silent = [box.connect() for _ in range(300)]
        assert read_answer(box.begin(None, "GET", "/healthz")).status == 200
        box.daemon.stop()
        del silent
    assert all(path_of(tmp_path / "state", name).exists() for name in names)


def test_a_log_that_nobody_reads_holds_up_nothing(start_daemon, tmp_path):
    reading, writing = os.pipe()
    with open(reading, "rb") as log, open(writing, "wb") as sink:
        daemon = start_daemon("--log-requests", "--state-dir", tmp_path, stderr=sink)
        client = daemon.client(timeout=PATIENCE_SECONDS / 4)
        client.put("n" * 200, [1])

        def flood():
            for _ in range(3000):
                client.buffer("n" * 200)

        flood()
        with closing(HTTPConnection(daemon.url.removeprefix("http://"))) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
        counted = int(re.search(r"^numd_daemon_log_lines_dropped_total (\d+)", metrics, re.M)[1])
        assert counted > 0
        report = next(line for line in log if b"were dropped" in line)
        assert int(report.split()[1]) >= counted

        flood()
        daemon.stop()
    assert path_of(tmp_path, client.name).exists()
