"""A daemon may refuse mappable memory and still have what sending needs."""

import json

import numd
import pytest
from twins import Twins, adamw, make_model


def assert_only_sending_works(client, device, refusal, caplog):
    options = {"client": client, "name": "run"}
    with pytest.raises(RuntimeError, match="transport='map' is not possible") as raised:
        adamw(make_model(device), options | {"transport": "map"})
    cause = raised.value.__cause__.__cause__
    assert isinstance(cause, refusal) and str(cause) in str(raised.value)
    assert client.buffers() == []

    optimizer = Twins(device, options).train(range(2)).ours.optimizer
    assert optimizer.transport == "send"
    assert "refuses a mappable buffer" in optimizer.transport_reason
    assert [optimizer.transport_reason in message for message in caplog.messages] == [True]


def test_a_quota_without_room_for_a_slab(start_daemon, tmp_path, device, caplog):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"clients": {"small": {"memory": "1MiB"}}}))
    client = start_daemon("--config", config).client("small")
    assert_only_sending_works(client, device, numd.QuotaExceeded, caplog)


def test_memory_without_room_for_a_slab(start_daemon, device, caplog):
    daemon = start_daemon("--memory", "8MiB")
    daemon.client().zeros("ballast", [7 << 20], "u8")
    assert_only_sending_works(daemon.client(), device, numd.OutOfMemory, caplog)


def test_a_device_that_cannot_map(start_daemon, monkeypatch, device, caplog):
    monkeypatch.setenv("NUMD_TEST_LACKS", "pools,vmm")
    client = start_daemon(program="tests/numd-faulty").client()
    assert_only_sending_works(client, device, numd.Conflict, caplog)
