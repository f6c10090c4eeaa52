"""A ttl counts from a buffer's last use, and is never taken only to be ignored."""

import time

import numd
import numpy as np
import pytest
from snapshot_files import wait_until


def test_reading_buffers_by_prefix_uses_them(client):
    client.put("read/w", [1], ttl=3)
    client.put("listed/w", [1], ttl=3)
    while client.buffers("listed/"):
        assert list(client.get_many("read/")) == ["w"]
        time.sleep(0.1)
    time.sleep(0.3)
    assert list(client.get_many("read/")) == ["w"]
    wait_until(lambda: not client.buffers())


def test_a_ttl_for_what_never_expires_is_refused(client):
    one = np.float32([[1]])
    client.put("mapped", one, mappable=True)
    client.define_optimizer("run", "sgd", [client.put("bound", one)])
    attempts = [
        lambda: client.put("new", one, mappable=True, ttl=9),
        lambda: client.zeros("new", 1, mappable=True, ttl=9),
    ]
    for name in ("mapped", "bound"):
        attempts += [
            lambda name=name: client.put(name, 4 * one, ttl=9),
            lambda name=name: client.call("cholesky", a=4 * one, store={"factor": name}, ttl=9),
        ]
    for attempt in attempts:
        with pytest.raises(numd.BadArgument, match="cannot have a ttl"):
            attempt()
    assert {name: x.tolist() for name, x in client.get_many().items()} == {
        "bound": [[1]],
        "mapped": [[1]],
    }
