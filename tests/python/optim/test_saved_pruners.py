"""Pruners come back from a snapshot as they were, and give the same bits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from snapshot_files import crash, path_of, refusal_of, seal, split, wait_until
from window_rules import normal

FIXTURE = Path(__file__).parents[2] / "fixtures/format2/pruners.snapshot.safetensors"
SIZE, M = 50, 6
GRADIENTS = np.float32(np.sin(np.arange(M * SIZE) ** 2).reshape(M, SIZE))
KINDS = {
    "dense": {},
    "masked": {"mask": np.arange(SIZE) % 3 > 0, "damp": 0.1 / 3, "compensated": False},
    "sparse": {"grad_topk": 3, "ttl": 3600},
    "paged": {"paged": True, "grad_topk": 2, "workspace": 1 << 20},
}


def define(client, name, rows):
    pruner = client.define_pruner(name, SIZE, M, block=16, **KINDS[name])
    if rows:
        pruner.add(GRADIENTS[:rows])
    return pruner


def solution_of(pruner):
    return pruner.solve(np.float32(normal(0, SIZE))).tobytes()


@pytest.mark.parametrize("rows", [0, 2, M])
def test_a_pruner_carries_on_after_a_restart(keeping, rows):
    daemon = keeping()
    client, unbroken = daemon.client(), daemon.client()
    expected = {name: solution_of(define(unbroken, name, M)) for name in KINDS}
    described = {name: define(client, name, rows).describe() for name in KINDS}
    used = client.info()["memory_used"]
    daemon.restart()
    client.accept_restart()

    assert {pruner.name: pruner.describe() for pruner in client.pruners()} == described
    assert client.info()["memory_used"] == used
    for pruner in client.pruners():
        if rows < M:
            pruner.add(GRADIENTS[rows:])
        assert solution_of(pruner) == expected[pruner.name]


def test_only_the_gradients_that_have_come_are_written(keeping, tmp_path):
    client = keeping().client()
    define(client, "dense", 2)
    assert client.snapshot()["pruners"] == 1
    saved = safetensors.numpy.load_file(path_of(tmp_path, client.name))
    assert list(saved) == ["/pruners/dense/values"]
    assert np.array_equal(saved["/pruners/dense/values"], GRADIENTS[:2])


def test_the_timer_notices_each_change(keeping, tmp_path):
    daemon = keeping("--snapshot-interval", "1")
    client = daemon.client()
    path = path_of(tmp_path, client.name)
    pruner = define(client, "dense", 0)
    wait_until(path.exists)
    empty = path.stat().st_size
    pruner.add(GRADIENTS)
    wait_until(lambda: path.stat().st_size > empty)
    pruner.delete()
    wait_until(lambda: not path.exists())
    crash(daemon, client)
    assert client.pruners() == []


def test_the_second_format_opens(keeping, tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    daemon = keeping()
    restored, fresh = daemon.client("pruners"), daemon.client()
    for name in KINDS:
        restored.pruner(name).add(GRADIENTS[4:])
        assert solution_of(restored.pruner(name)) == solution_of(define(fresh, name, M))
    assert restored.mapping("tiny").slab != restored.mapping("small").slab


def test_a_pruner_that_no_daemon_wrote_is_refused(keeping, tmp_path):
    def edited(edit):
        header, data = split(FIXTURE.read_bytes())
        edit(header, data)
        return seal(header, data)

    def redefine(old, new):
        def edit(header, _):
            keys = header["__metadata__"]
            keys["/pruners/dense/definition"] = keys["/pruners/dense/definition"].replace(old, new)

        return edit

    def stray_index(header, data):
        data[header["/pruners/sparse/indices"]["data_offsets"][0]] = 99

    cases = {
        "index": (stray_index, "outside its block"),
        "fewer": (redefine('"gradients": 4', '"gradients": 3'), "fits no pruner"),
        "more": (redefine('"m": 6', '"m": 3'), "gradients"),
        "mask": (redefine('"masked": false', '"masked": true'), "lacks a tensor"),
        "size": (redefine('"size"', '"sise"'), "lacks size"),
    }
    for name, (edit, _) in cases.items():
        path_of(tmp_path, name).write_bytes(edited(edit))
    daemon = keeping()
    for name, (_, words) in cases.items():
        assert words in refusal_of(daemon, name)
