"""Mappable memory is used again once nobody maps it, and not before."""

import gc
import mmap
import os
import random
import re
import socket
import time
from contextlib import ExitStack

import numd.torch
import numpy as np
import pytest
import torch
from snapshot_files import wait_until

KIB, MIB = 1 << 10, 1 << 20


def lease(info, stack):
    """A connection that holds the buffer's part, and the descriptor of its slab."""
    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
    connection.connect(re.sub("^@", "\0", info.socket))
    connection.sendall(f"lease {info.ticket}\n".encode())
    answer, (descriptor,), _, _ = socket.recv_fds(connection, 1024, 1)
    stack.callback(os.close, descriptor)
    return connection, answer, descriptor


def fits_without_a_new_slab(client, size):
    used = client.info()["memory_used"]
    client.zeros("trial", size, "u8", mappable=True)
    grown = client.info()["memory_used"] > used
    client.delete("trial")
    return not grown


@pytest.mark.large
@pytest.mark.parametrize("kept", [KIB, 100 * KIB])
def test_a_sweep_that_keeps_a_little_of_each_trial_stays_small(start_daemon, kept):
    client = start_daemon("--memory", "128MiB", "--host-memory", "64MiB").client()
    for trial in range(60):
        layers = [client.zeros(f"layer{i}", MIB, "u8", mappable=True) for i in range(12)]
        client.put(f"kept{trial}", np.full(kept, trial, np.uint8), mappable=True)
        assert client.info()["memory_used"] <= 48 * MIB
        for layer in layers:
            client.delete(layer)
    assert all((client.get(f"kept{trial}") == trial).all() for trial in range(60))


@pytest.mark.large
def test_a_sweep_of_trainers_reuses_the_memory_of_the_models_that_are_gone(start_daemon):
    daemon = start_daemon("--memory", "128MiB", "--host-memory", "64MiB")
    client, survivors = daemon.client(), {}
    for trial in range(30):
        params = [torch.full([MIB // 4], 1.0 + trial, device=daemon.backend) for _ in range(4)]
        optimizer = numd.torch.SGD(params, lr=1, client=client, name="trial", transport="map")
        client.zeros(f"kept{trial}", 100 * KIB, "u8", mappable=True)
        optimizer.discard()
        if trial % 10 == 0:
            survivors[trial] = params
        del params, optimizer
        gc.collect()
    for trial, params in survivors.items():
        assert all((param == 1 + trial).all() for param in params)
    assert client.info()["memory_used"] <= 96 * MIB


def test_kept_models_cost_no_descriptors(daemon, client):
    def count():
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), daemon.pid)]

    kept, counts = [], []
    for trial in range(20):
        kept.append([torch.ones(size, device=daemon.backend) for size in (10, 100 * KIB)])
        numd.torch.SGD(kept[-1], client=client, name=f"t{trial}", transport="map").discard()
        counts.append(count())
    first = counts[0]  # A GPU's driver opens files of its own at first use.
    wait_until(lambda: all(now <= then + 8 for now, then in zip(count(), first, strict=True)), 10)


def test_a_full_quota_is_blamed_on_memory_that_is_still_mapped(start_daemon):
    client = start_daemon("--memory", "2MiB").client()
    for name in ("keeps the slab", "x"):
        client.zeros(name, MIB, "u8", mappable=True)
    client.mapping("x")
    client.delete("x")
    with pytest.raises(numd.QuotaExceeded, match="1 MiB of deleted buffers is not reused"):
        client.zeros("y", MIB, "u8", mappable=True)


def test_after_a_restart_deleting_a_run_frees_its_memory(keeping):
    daemon = keeping("--memory", "128MiB", "--host-memory", "64MiB")
    client = daemon.client()
    client.put("a-note", np.arange(128), mappable=True)
    client.zeros("a-head", MIB, "u8", mappable=True)
    for i in range(100):
        client.zeros(f"run/{i}", MIB, "u8", mappable=True)
    used = client.info()["memory_used"]
    for _ in range(2):
        daemon.restart()
        client.accept_restart()
        assert client.info()["memory_used"] <= used
    for buffer in client.buffers("run/"):
        client.delete(buffer)
    assert client.info()["memory_used"] == 4 * MIB
    assert client.get("a-note").tolist() == list(range(128))


def test_a_part_is_reused_only_when_every_lease_on_it_has_ended(client):
    for name in ("keeps the slab", "x"):
        client.zeros(name, MIB, "u8", mappable=True)
    with ExitStack() as first, ExitStack() as second:
        assert lease(client.mapping("x"), first)[1] == b"leased\n"
        connection = lease(client.mapping("keeps the slab"), second)[0]
        connection.sendall(f"lease {client.mapping('x').ticket}\n".encode())
        client.delete("x")
        for stack in (first, second):
            time.sleep(0.2)
            assert not fits_without_a_new_slab(client, MIB)
            stack.close()
    wait_until(lambda: fits_without_a_new_slab(client, MIB))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_keeps_the_lease_until_it_dies(client):
    for name in ("keeps the slab", "x"):
        client.zeros(name, MIB, "u8", mappable=True)
    with ExitStack() as stack:
        lease(client.mapping("x"), stack)
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
    try:
        client.delete("x")
        time.sleep(0.2)
        assert not fits_without_a_new_slab(client, MIB)
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)
    wait_until(lambda: fits_without_a_new_slab(client, MIB))


def test_a_slab_of_one_buffer_needs_no_lease(client):
    client.zeros("x", 8 * MIB, "u8", mappable=True)
    with ExitStack() as stack:
        connection, answer, _ = lease(client.mapping("x"), stack)
        assert (answer, connection.recv(1)) == (b"ok\n", b"")


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_events_changes_a_buffer_or_a_mapping(client, seed):
    """Each buffer is filled with a byte of its own, and so shows any other that overlaps it."""
    chance, live, mapped = random.Random(seed), {}, []
    can_map = client.info()["backend"] == "cpu"
    with ExitStack() as everything:
        for event in range(400):
            roll = chance.random()
            if roll < 0.45 or not live:
                size = chance.choice([0, 1, 300, 5000, 60 * KIB, 70 * KIB, 700 * KIB])
                live[f"x{event}"] = np.full(size, event % 251 + 1, np.uint8)
                client.put(f"x{event}", live[f"x{event}"], mappable=True)
            elif roll < 0.8:
                name = chance.choice(sorted(live))
                assert np.array_equal(client.get(name), live.pop(name))
                client.delete(name)
            elif roll < 0.92 and can_map:
                name, stack = chance.choice(sorted(live)), everything.enter_context(ExitStack())
                info = client.mapping(name)
                memory = stack.enter_context(mmap.mmap(lease(info, stack)[2], info.slab_bytes))
                mapped.append((memory, info.offset, live[name].tobytes(), stack))
            elif mapped:
                mapped.pop(chance.randrange(len(mapped)))[-1].close()
            for memory, offset, expected, _ in mapped:
                assert memory[offset : offset + len(expected)] == expected
    for name, expected in live.items():
        assert np.array_equal(client.get(name), expected)
        client.delete(name)
    assert client.info()["memory_used"] == 0
