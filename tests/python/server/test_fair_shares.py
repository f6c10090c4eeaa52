"""One caller, however slow or greedy, keeps no other out."""

import json
import time
from contextlib import suppress
from http.client import HTTPResponse, IncompleteRead

import numd
import numpy as np
import pytest
from safetensors.numpy import save
from tenants import (
    CLIENTS,
    eventually,
    has_ended,
    read_answer,
    start_box_fixture,  # noqa: F401
)

KIB, MIB = 1 << 10, 1 << 20
IMPATIENT = ("--header-timeout", "1", "--rate-window", "1", "--min-rate", "4KiB")
CROWDED = ("--max-connections", "16", "--max-client-connections", "4")
JSON = {"Content-Type": "application/json"}
RAW = {"Accept": "application/octet-stream"}


def others_are_served(box):
    assert box.ask(None, "GET", "/healthz").status == 200
    assert box.ask("b", "POST", "/v1/ops/cholesky", {"a": [[4]]}).json["factor"]["data"] == [[2]]


def trickle(*connections):
    """Sends each a byte at a time, until the daemon has hung up on them all."""

    def all_ended():
        for connection in connections:
            with suppress(ConnectionError):
                connection.send(b" ")
        return all(map(has_ended, connections))

    eventually(all_ended)


def test_the_usual_limits(client):
    usual = {"header_timeout": 10, "min_rate": 64 * KIB, "rate_window": 60}
    assert client.info()["limits"].items() >= usual.items()


def test_slow_senders_are_cut_and_those_who_wait_are_not(start_box):
    box = start_box(*IMPATIENT)
    client = box.client("a")
    client.put("w", np.zeros(1, np.float32))
    client.define_optimizer("o", "sgd", ["w"], workers=2)
    steps = [json.dumps({"worker": i, "step": 1, "grads": {"w": [1]}}).encode() for i in (0, 1)]
    waiting = box.begin("a", "POST", "/v1/optimizers/o/step", len(steps[0]))
    waiting.sendall(steps[0])
    idle, reused = box.begin("a", "GET", "/v1/info"), box.begin("a", "GET", "/v1/info")
    assert read_answer(idle).status == read_answer(reused).status == 200

    silent, heading = box.connect(), box.connect()
    for connection in (heading, reused):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: ")
    slow = box.begin(
        "a", "PUT", "/v1/buffers/x?dtype=u8&shape=1000000", 1000000, {"Content-Type": RAW["Accept"]}
    )
    slow.sendall(bytes(900000))  # a quick start earns nothing for later
    trickle(heading, reused, slow)
    eventually(lambda: has_ended(silent))

    steady = box.begin("a", "PUT", "/v1/buffers/y", 30 * 8 * KIB + 3, JSON)
    for _ in range(30):
        steady.sendall(b" " * 8 * KIB)
        time.sleep(0.05)
    steady.sendall(b"[1]")
    assert read_answer(steady).status == 201
    assert read_answer(box.begin("a", "GET", "/v1/info", connection=idle)).status == 200
    assert box.ask("a", "POST", "/v1/optimizers/o/step", steps[1]).status == 200
    assert read_answer(waiting).json["applied"]
    assert [each.name for each in client.buffers()] == ["w", "y"]
    assert client.info()["memory_used"] == 12


def test_a_stalled_download_is_cut_and_a_steady_one_is_not(start_box):
    box = start_box(*IMPATIENT)
    client = box.client("a")
    client.zeros("x", [24 * MIB], dtype="u8")
    with (
        HTTPResponse(box.begin("a", "GET", "/v1/buffers/x", headers=RAW)) as stalled,
        HTTPResponse(box.begin("a", "GET", "/v1/buffers/x", headers=RAW)) as steady,
    ):
        stalled.begin()
        steady.begin()
        client.delete("x")
        for _ in range(48):
            assert len(steady.read(MIB // 2)) == MIB // 2
            time.sleep(0.04)
        eventually(lambda: client.info()["memory_used"] == 0)
        with pytest.raises((IncompleteRead, ConnectionError)):
            stalled.read()


def test_a_reader_gets_credit_for_the_end_of_the_reply_before(start_box):
    box = start_box("--rate-window", "2", "--min-rate", "768KiB")
    box.client("a").zeros("x", [4 * MIB], dtype="u8")
    connection = box.connect()
    for _ in range(3):
        box.begin("a", "GET", "/v1/buffers/x", headers=RAW, connection=connection)
    began, received = time.monotonic(), 0
    while received < 9 * MIB:
        piece = connection.recv(64 * KIB)
        assert piece
        received += len(piece)
        time.sleep(max(0, began + received / (1.5 * MIB) - time.monotonic()))


@pytest.mark.large
def test_limits_of_over_a_minute_are_kept_and_idle_connections_still_end(start_box):
    box = start_box("--header-timeout", "600", "--rate-window", "600")
    silent, pausing = box.connect(), box.begin("a", "PUT", "/v1/buffers/x", 3, JSON)
    idle = box.begin("a", "GET", "/v1/info")
    assert read_answer(idle).status == 200
    assert idle.recv(1) == b""
    time.sleep(2)
    pausing.sendall(b"[1]")
    assert read_answer(pausing).status == 201
    assert read_answer(box.begin("a", "GET", "/v1/info", connection=silent)).status == 200


def test_a_long_list_arrives_whole(client):
    names = [f"{i:0200}" for i in range(2000)]
    client.put_many(dict.fromkeys(names, np.zeros(1)))
    assert [each.name for each in client.buffers()] == names


def test_trickling_requests_take_only_their_clients_share(start_box):
    box = start_box(*CROWDED)
    for _ in range(200):
        with suppress(ConnectionError):
            box.begin("a", "PUT", "/v1/buffers/x", 1000, JSON).sendall(b"[")
    eventually(lambda: box.ask("a", "GET", "/v1/info").status == 429)
    others_are_served(box)
    assert box.holdings()["a"]["requests"] == 4


def test_idle_connections_take_only_their_clients_share(start_box):
    box = start_box(*CROWDED)
    connections = []
    for i in range(40):
        connections.append(box.begin("a", "GET", "/v1/info"))
        answer = read_answer(connections[-1])
        assert answer.status == 200 and (answer.headers.get("Connection") == "close") == (i >= 4)
    others_are_served(box)
    assert not any(map(has_ended, connections[:4]))


def test_strangers_make_room(start_box):
    box = start_box(*CROWDED, "--header-timeout", "600")
    kept = box.begin("a", "GET", "/v1/info")
    assert read_answer(kept).status == 200
    strangers = []
    for i in range(200):
        strangers.append(box.begin(None, "GET", "/healthz") if i % 2 else box.connect())
        if i % 2:
            assert read_answer(strangers[-1]).status == 200
    others_are_served(box)
    eventually(lambda: sum(not has_ended(each) for each in strangers) <= 16 + 64)
    assert not has_ended(kept)


def test_one_client_cannot_take_all_the_hosts_memory(start_box):
    clients = CLIENTS | {"ops": CLIENTS["ops"] | {"host_memory": "1MiB"}}
    box = start_box("--host-memory", "16MiB", clients=clients)
    greedy, piece = box.client("a"), b" " * MIB
    greedy.define_pruner("p", 3 * MIB, 1, paged=True)
    record = box.holdings()["a"]["host_memory_used"] - 12 * MIB
    for sent in (piece, piece[record:]):
        box.begin("a", "PUT", "/v1/buffers/x", MIB + 3, JSON).sendall(sent)
    eventually(lambda: box.holdings()["a"]["host_memory_used"] == 14 * MIB)

    refused = box.ask("a", "PUT", "/v1/buffers/y", [1])
    assert refused.code == "busy" and refused.headers["Retry-After"]
    assert box.ask("b", "PUT", "/v1/buffers/y", piece + b"[1]").status == 201
    assert box.ask("ops", "PUT", "/v1/buffers/y", piece + b"[1]", JSON).code == "too_large"
    with pytest.raises(numd.OutOfMemory):
        box.client("b").define_pruner("p", 1024, 1, paged=True)
    greedy.pruner("p").delete()
    assert box.holdings()["a"]["host_memory_used"] == 2 * MIB - record


def test_the_usual_limits_are_refused_before_their_memory_is_taken(start_box):
    box = start_box("--memory", "1MiB", "--host-memory", "64MiB")
    file = {"Content-Type": "application/x-safetensors"}
    for length, headers in ((256 * MIB + 1, JSON), ((64 << 30) + 1, file)):
        assert read_answer(box.begin("a", "PUT", "/v1/buffers/x", length, headers)).status == 413
    assert (
        read_answer(box.begin("a", "PUT", "/v1/buffers/x", 1 << 30, file)).code == "quota_exceeded"
    )

    for body in (
        (16 * MIB + 1).to_bytes(8, "little") + b"{" + b" " * 16 * MIB,
        b'{"buffer": "' + b"n" * 16 * MIB + b'"}',
        b"[" * 33 + b"1" + b"]" * 33,
        b"[" * 9 + b"1" + b"]" * 9,
        save({"x": np.zeros([1] * 9)}),
    ):
        assert box.ask("a", "PUT", "/v1/buffers/x", body).code == "too_large", body[:40]
    assert box.client("a").info()["memory_used"] == 0
    others_are_served(box)
