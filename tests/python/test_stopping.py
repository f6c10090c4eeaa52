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
from snapshot_files import crash, path_of, status_of, wait_until
from tenants import read_answer

ASYNC = {"Prefer": "respond-async"}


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
    wait_until(lambda: daemon.process.poll() or "--config" in capfd.readouterr().err)
    assert client.get("w") == [1]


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
def test_one_clients_queue_does_not_keep_a_stop_from_saving_the_others(keeping, tmp_path, interval):
    daemon = keeping("--snapshot-interval", interval)
    other = daemon.client("other")
    other.put("w", [1])
    daemon.client("default").put("a", np.eye(8192 if daemon.backend == "cuda" else 3000))
    for _ in range(1000):
        assert status_of(daemon, "POST", "/v1/ops/cholesky?a=@a&store.factor=f", ASYNC) == 202
    os.kill(daemon.pid, signal.SIGTERM)
    try:
        wait_until(path_of(tmp_path, "other").exists, 30)
    finally:
        crash(daemon, other)  # as a supervisor that has run out of patience would
    assert not path_of(tmp_path, "default").exists()
    assert other.get("w") == [1]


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
