"""Large tensors travel in pieces, and still arrive whole or not at all."""

import tracemalloc
from contextlib import suppress

import numd
import numpy as np
import pytest
import torch

pytestmark = pytest.mark.large

COUNT = (17 << 20) // 4 + 3
LARGE = np.arange(COUNT, dtype=np.float32)


def names(client):
    return [buffer.name for buffer in client.buffers()]


def test_put_and_get(relay, relayed):
    assert np.array_equal(relayed.get(relayed.put("x", LARGE)), LARGE)
    assert relay.count("PATCH") > 1 and relay.count("GET /v1/buffers/x ") > 2
    assert names(relayed) == ["x"]


def test_options_apply_to_the_whole(client):
    assert np.array_equal(client.get(client.put("wide", LARGE, dtype="f64")), LARGE)
    assert client.mapping(client.put("mapped", LARGE, mappable=True)).shape == LARGE.shape
    assert names(client) == ["mapped", "wide"]


@pytest.mark.parametrize("connections", [1, 8])
def test_nothing_large_is_copied(daemon, client, connections):
    client, out = daemon.client(client.name, connections=connections), np.empty_like(LARGE)
    tracemalloc.start()
    try:
        client.get(client.put("x", LARGE), out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < LARGE.nbytes / 8 and np.array_equal(out, LARGE)


def test_an_upload_that_breaks_off_changes_nothing(client, relay, relayed):
    client.put("x", [1.0])
    relay.before_request = lambda head: relay.cut_request("PATCH", after=100)
    with pytest.raises(numd.ConnectionFailed):
        relayed.put("x", LARGE)
    assert names(client) == ["x"] and client.get("x").tolist() == [1]


def test_a_download_never_mixes_versions(client, relay, relayed):
    client.put("x", LARGE)
    overwrites = [-LARGE]

    def overwrite_after_the_opening(head):
        if "If-Match" in head:
            with suppress(IndexError):
                client.put("x", overwrites.pop())

    relay.before_request = overwrite_after_the_opening
    assert np.array_equal(relayed.get("x"), -LARGE)


def test_a_call(relay, relayed):
    b = torch.from_numpy(LARGE).reshape(1, -1)
    assert torch.equal(relayed.triangular_solve(torch.tensor([[2.0]]), b), b / 2)
    assert relay.count("PATCH") > 1 and relay.count("GET /v1/buffers/.libnumd") > 1
    with pytest.raises(numd.NotPositiveDefinite):
        relayed.spd_solve(torch.tensor([[-1.0]]), b)
    assert names(relayed) == []


def test_a_step(client):
    sizes = {"large": COUNT, "middle": 1 << 20, "small": 5, "none": 0}
    params = [client.zeros(name, size, "f32") for name, size in sizes.items()]
    optimizer = client.define_optimizer("o", "sgd", params, lr=1)
    into = {name: torch.ones(size) for name, size in sizes.items()}
    optimizer.step({name: LARGE[:size] for name, size in sizes.items()}, into=into)
    assert all(np.array_equal(into[name].numpy(), -LARGE[:size]) for name, size in sizes.items())
    assert names(client) == sorted(sizes)


def test_tight_limits(start_daemon):
    limits = ("--memory", "20MiB", "--max-buffers", "1", "--max-client-connections", "2")
    client = start_daemon("--backend", "cpu", *limits).client()
    client.put("x", [1.0])
    assert np.array_equal(client.get(client.put("x", LARGE)), LARGE)
    with pytest.raises(numd.QuotaExceeded) as caught:
        client.put("x", -LARGE)
    assert caught.value.limit == 20 << 20
    assert np.array_equal(client.get("x"), LARGE)
