"""Devices without memory pools, mappable memory, memory of their own, or free hardware queues."""

import numpy as np
import pytest
from daemons import BACKEND, numd

only_on_a_card = pytest.mark.skipif(BACKEND != "cuda", reason="needs NUMD_TEST_BACKEND=cuda")
VALUES = np.arange(1000, dtype=np.float32)


@pytest.mark.parametrize("lacks", ["vmm", "descriptors"])
def test_a_device_that_cannot_map_refuses_mappable_buffers(start_faulty, lacks):
    with start_faulty(lacks=lacks).client() as client:
        with pytest.raises(numd.Conflict):
            client.put("x", VALUES, mappable=True)
        with pytest.raises(numd.Conflict):
            client.zeros("x", [3], "f32", mappable=True)
        with pytest.raises(numd.Conflict):
            client.put_many({"x": VALUES}, mappable=True)
        assert client.buffers() == [] and client.info()["memory_used"] == 0
        np.testing.assert_array_equal(client.get(client.put("x", VALUES)), VALUES)


def test_a_device_that_cannot_map_restores_mappable_buffers_as_plain(start_faulty, tmp_path):
    able = start_faulty("--state-dir", tmp_path)
    with able.client("kept") as client:
        client.put("x", VALUES, mappable=True)
    able.stop()
    with start_faulty("--state-dir", tmp_path, lacks="vmm").client("kept") as client:
        np.testing.assert_array_equal(client.get("x"), VALUES)
        with pytest.raises(numd.Conflict):
            client.mapping("x")


@only_on_a_card
@pytest.mark.parametrize("lacks", ["pools", "host_pool", "pools,vmm"])
def test_a_card_without_pools_computes_the_same(start_faulty, lacks):
    def compute(daemon):
        with daemon.client() as client:
            factor = client.cholesky(np.eye(300, dtype=np.float32) + 1)
            for name, paged in [("resident", False), ("paged", True)]:
                client.put(name, VALUES)
                optimizer = client.define_optimizer(name, "adam", [name], paged=paged)
                for _ in range(2):
                    optimizer.step({name: np.cos(VALUES)})
                optimizer.delete()
            return factor, client.get("resident"), client.get("paged")

    np.testing.assert_equal(compute(start_faulty(lacks=lacks)), compute(start_faulty()))


@only_on_a_card
def test_a_card_without_pools_gets_its_memory_back(start_faulty):
    with start_faulty("--memory", "1024GiB", lacks="pools").client() as client:
        with pytest.raises(numd.OutOfMemory, match="the GPU has no room"):
            client.zeros("x", [512 << 30], "u8")
        for _ in range(512):  # Together these are as large as the one that did not fit.
            client.delete(client.zeros("x", [1 << 30], "u8"))


@only_on_a_card
def test_an_integrated_gpu_leaves_the_host_its_share(start_faulty):
    def limits(*flags, **variables):
        with start_faulty(*flags, **variables).client() as client:
            return client.info()["limits"]

    card, cpu = limits(), limits("--backend", "cpu")
    integrated = limits(lacks="own_memory")
    assert integrated["memory"] == min(card["memory"], cpu["memory"])
    assert integrated["host_memory"] == cpu["host_memory"]


@only_on_a_card
def test_a_card_whose_queues_are_taken_says_so(start_faulty, capfd):
    with pytest.raises(pytest.fail.Exception, match="exit status 1"):
        start_faulty(lacks="queues")
    assert "GPU 0 has no memory or no hardware queues left" in capfd.readouterr().err
