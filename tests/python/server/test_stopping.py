"""What a signal leaves on the disk, whatever the clients are in the middle of."""

import json
import os
import signal
import socket
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import pytest
from daemons import PATIENCE_SECONDS
from long_work import ASYNC, PRODUCT, ask, begin_endless_product
from snapshot_files import await_log, crash, path_of, status_of, wait_until
from tenants import read_answer


def begin(daemon, method, target, body=b"", length=None):
    """Sends a request as the default client, and reads nothing."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(daemon.url).port))
    connection.settimeout(PATIENCE_SECONDS)
    head = f"{method} {target} HTTP/1.1\r\nHost: localhost\r\nAccept: application/x-safetensors\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return closing(connection)


def test_sighup_without_a_config_loses_nothing(keeping, capfd):
    daemon = keeping()
    client = daemon.client()
    client.put("w", [1])
    os.kill(daemon.pid, signal.SIGHUP)
    await_log(capfd, "--config")
    assert client.get("w") == [1]


def test_a_schedulers_signals_lose_nothing(keeping):
    daemon = keeping()
    client = daemon.client()
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        os.kill(daemon.pid, warning)
    client.put("w", [1])
    os.kill(daemon.pid, signal.SIGXCPU)
    assert daemon.wait(PATIENCE_SECONDS) == 0
    daemon.start()
    assert daemon.client(client.name).get("w") == [1]


def test_a_stop_saves_before_it_waits_for_a_slow_reader(keeping, tmp_path):
    daemon = keeping()
    daemon.client("default").zeros("large", 32 << 20, "u8")
    with begin(daemon, "GET", "/v1/buffers/large") as download:
        download.recv(1, socket.MSG_PEEK)
        os.kill(daemon.pid, signal.SIGTERM)
        wait_until(path_of(tmp_path, "default").exists)
        assert status_of(daemon, "GET", "/healthz") == 200
        assert len(read_answer(download).body) > 32 << 20
    assert daemon.wait(PATIENCE_SECONDS) == 0


@pytest.mark.large
@pytest.mark.parametrize("interval", ["0", "3600"])
def test_a_stop_saves_what_is_committed_beside_a_running_op(keeping, tmp_path, interval):
    daemon = keeping("--snapshot-interval", interval)
    busy, other = daemon.client("default"), daemon.client("other")
    busy.put("w", [1])
    other.put("w", [2])
    begin_endless_product(busy, "&store.y=y")
    with begin(daemon, "POST", "/v1/snapshots"):  # which waits in the queue, unlike the stop's
        daemon.terminate()
        try:
            wait_until(lambda: all(path_of(tmp_path, c.name).exists() for c in (busy, other)), 30)
            assert daemon.process.poll() is None
        finally:
            crash(daemon, busy, other)  # as a supervisor that has run out of patience would
    assert (busy.get("w"), other.get("w")) == ([1], [2])
    assert "y" not in [buffer.name for buffer in busy.buffers()]


@pytest.mark.large
def test_the_timer_saves_beside_a_running_op(keeping, tmp_path):
    daemon = keeping("--snapshot-interval", "1")
    client = daemon.client()
    job = begin_endless_product(client)
    try:
        path_of(tmp_path, client.name).unlink(missing_ok=True)
        wait_until(path_of(tmp_path, client.name).exists, 30)
        assert ask(client, "GET", f"/v1/jobs/{job}")[0] == 202
    finally:
        crash(daemon, client)
    assert len(client.buffers()) == 3


@pytest.mark.large
def test_a_second_signal_drops_the_work_and_still_saves(keeping, capfd):
    daemon = keeping()
    client = daemon.client("default")
    client.put("w", [1])
    begin_endless_product(client, "&store.y=y")
    assert ask(client, "POST", PRODUCT + "&store.y=z", ASYNC)[0] == 202
    daemon.terminate()
    await_log(capfd, "a second signal")
    daemon.terminate()
    try:
        assert daemon.wait(30) == 0
    finally:
        if daemon.process:
            daemon.kill()
    assert "dropping the unfinished work of the client default (2)" in capfd.readouterr().err
    daemon.start()
    client.accept_restart()
    assert [buffer.name for buffer in client.buffers()] == ["b", "indices", "values", "w"]


def test_a_stop_finishes_the_queue_and_saves_what_that_stores(keeping):
    daemon = keeping()
    client = daemon.client("default")
    client.put("a", np.eye(500) * 4)
    for i in range(20):
        assert ask(client, "POST", f"/v1/ops/cholesky?a=@a&store.factor=f{i}", ASYNC)[0] == 202
    daemon.restart()
    client.accept_restart()
    assert len(client.buffers()) == 21
    assert np.array_equal(client.get("f19"), np.eye(500) * 2)


def test_a_stop_saves_neither_half_a_round_nor_half_an_upload(keeping):
    daemon = keeping()
    client = daemon.client("default")
    client.put("w", [1, 2], dtype="f32")
    optimizer = client.define_optimizer("run", "sgd", ["w"], lr=1, workers=2)
    step = json.dumps({"worker": 0, "step": 1, "grads": {"w": [1, 1]}}).encode()
    with (
        begin(daemon, "PATCH", "/v1/buffers/w?offset=0", bytes(4), length=8),
        begin(daemon, "POST", "/v1/optimizers/run/step", step) as worker,
    ):
        wait_until(lambda: optimizer.describe()["waiting"] == [0])
        daemon.restart()
        assert read_answer(worker).status == 503
    client.accept_restart()
    assert client.get("w").tolist() == [1, 2]
    assert (optimizer.describe()["step"], optimizer.describe()["waiting"]) == (0, [])
