"""What a snapshot holds, and that all of it comes back."""

import itertools
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numd
import numpy as np
import pytest
import safetensors.torch
import test_resuming as first_order
import test_window_state_files as windows
import torch
from snapshot_files import DIGITS, checksum_of, crash, path_of, split, status_of, wait_until
from window_rules import SMALL, bits_of, normal

FIXTURE = Path(__file__).parents[2] / "fixtures/format1/fixture.snapshot.safetensors"
DTYPES = ["float64", "float32", "float16", "bfloat16"]
DTYPES += ["int64", "int32", "int16", "int8", "uint8", "bool"]
SHAPES = [(), (0,), (3, 0, 2), (7,), (2, 1, 3, 1, 1, 2, 1, 1), (300_001,)]


def random_bits(dtype, shape):
    """NaNs of every payload among them."""
    bits = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize))
    return bits.to(torch.uint8).view(dtype).reshape(shape)


def described(tensors):
    return {
        name: (x.dtype, x.shape, x.numel() and x.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, x in tensors.items()
    }


def test_every_dtype_and_shape_comes_back_and_opens_in_the_stock_library(keeping, tmp_path):
    tensors = {
        f'{dtype}/"é\\ {shape}': random_bits(getattr(torch, dtype), shape)
        for dtype, shape in itertools.product(DTYPES, SHAPES)
    }
    daemon = keeping()
    client = daemon.client("all")
    client.put_many(tensors)
    saved, path = client.snapshot(), path_of(tmp_path, "all")
    size = path.stat().st_size
    assert saved == {"buffers": len(tensors), "optimizers": 0, "pruners": 0, "bytes": size}
    assert described(safetensors.torch.load_file(path)) == described(tensors)
    file = path.read_bytes()
    assert file[DIGITS].decode() == checksum_of(file)
    assert split(file)[0]["__metadata__"] == {"checksum": checksum_of(file), "format": "1"}

    crash(daemon, client)
    restored = client.get_many(out={name: torch.empty_like(x) for name, x in tensors.items()})
    assert described(restored) == described(tensors)
    client.snapshot()
    assert path.read_bytes() == file


def test_buffers_keep_their_ttl_and_mappability(keeping):
    daemon = keeping()
    client = daemon.client()
    client.put("brief", [1], ttl=3)
    client.put("plain", [2])
    client.put("mapped", [3], mappable=True)
    client.snapshot()
    crash(daemon, client)
    assert [buffer.name for buffer in client.buffers()] == ["brief", "mapped", "plain"]
    assert client.mapping("mapped").slab_bytes > 0
    assert client.get("mapped") == [3]
    with pytest.raises(numd.Conflict):
        client.mapping("plain")
    wait_until(lambda: [buffer.name for buffer in client.buffers()] == ["mapped", "plain"])


def test_every_optimizer_resumes_exactly(keeping):
    daemon, runs = keeping(), []
    shared = daemon.client()
    for i, case in enumerate(first_order.CASES):
        runs.append((shared, first_order.define(shared, f"run{i}", case), first_order.take_steps))
    for (algorithm, changes), paged in itertools.product(windows.VARIANTS, [False, True]):
        own = daemon.client()
        optimizer = windows.define_model(own, algorithm, paged=paged, **changes)
        runs.append((own, optimizer, windows.take_steps))
    clients = {client for client, _, _ in runs}

    for _, optimizer, take_steps in runs:
        take_steps(optimizer, 5)
    used = {client: client.info()["memory_used"] for client in clients}
    for client in clients:
        client.snapshot()
    for _, optimizer, take_steps in runs:
        take_steps(optimizer, 5)
    expected = [(optimizer.describe(), bits_of(optimizer)) for _, optimizer, _ in runs]

    crash(daemon, *clients)
    assert {client: client.info()["memory_used"] for client in clients} == used
    for (client, old, take_steps), wanted in zip(runs, expected, strict=True):
        optimizer = client.optimizer(old.name)
        assert optimizer.steps == 5
        take_steps(optimizer, 5)
        assert (optimizer.describe(), bits_of(optimizer)) == wanted


@pytest.mark.parametrize("algorithm", ["adamw", *SMALL])
def test_what_gradients_that_are_not_finite_leave_comes_back(keeping, algorithm):
    daemon = keeping()
    client = daemon.client()
    weights = client.put("w", normal(0, 200))
    optimizer = client.define_optimizer("run", algorithm, [weights], **SMALL.get(algorithm, {}))
    optimizer.step({"w": normal(2, 200)})
    for grad in [np.full(200, np.nan, np.float32), np.where(normal(1, 200) > 0, np.inf, 1)] * 2:
        with suppress(numd.NotPositiveDefinite):
            optimizer.step({"w": grad.astype(np.float32)}, check=False)
    expected = bits_of(optimizer)
    client.snapshot()
    crash(daemon, client)
    assert bits_of(optimizer) == expected


def test_a_step_repeated_after_the_restart_is_not_taken_twice(keeping):
    daemon = keeping()
    client = daemon.client()
    optimizer = client.define_optimizer("run", "sgd", [client.put("w", [1, 1], dtype="f32")], lr=1)
    optimizer.step({"w": [3, 4]})
    daemon.restart()
    with pytest.raises(numd.Restarted, match="snapshot"):
        optimizer.step({"w": [3, 4]}, step=1)
    client.accept_restart()
    assert optimizer.step({"w": [3, 4]}, step=1) == numd.StepResult(1, False, 5.0)
    assert client.get("w").tolist() == [-2, -3]
    with pytest.raises(numd.InUse):
        client.delete("w")


def test_no_buffer_passes_for_state_or_metadata(keeping, tmp_path):
    daemon = keeping()
    client = daemon.client("names")
    names = ["w", "w:exp_avg", "optimizers/a/w:exp_avg", "ttl/w", "format", "v", "x" * 255]
    for value, name in enumerate(names):
        client.put(name, [value], dtype="f32")
    owners = {"a": "w", "a-b": "v", "A" * 64: "x" * 255}
    for optimizer, name in owners.items():
        client.define_optimizer(optimizer, "adam", [name]).step({name: [len(optimizer)]})
    before = client.get_many(), [bits_of(optimizer) for optimizer in client.optimizers()]
    daemon.restart()
    client.accept_restart()
    assert (client.get_many(), [bits_of(optimizer) for optimizer in client.optimizers()]) == before
    stock = safetensors.torch.load_file(path_of(tmp_path, "names"))
    assert stock["w:exp_avg"].item() == 1
    assert stock["/optimizers/a-b/v:exp_avg"].item() == pytest.approx(0.3)


def test_a_client_that_fills_its_quota_is_saved_and_restored(keeping):
    daemon = keeping("--memory", "24MiB")
    client = daemon.client()
    # Stored in this order, these leave no slab with room to spare. In order of name they would.
    for name, mib in [("c", 2), ("d", 4), ("a", 7), ("b", 1)]:
        client.zeros(name, mib << 20, "u8", mappable=True)
    optimizer = windows.take_steps(windows.define_model(client, "sparse_mfac"), 2)
    paged = client.define_optimizer(
        "paged", "adam", [client.zeros("big", 1 << 20, "f32")], paged=True
    )
    info = client.info()
    client.zeros("rest", info["memory_limit"] - info["memory_used"], "u8")
    with pytest.raises(numd.QuotaExceeded):
        client.zeros("more", 1, "u8")
    expected = bits_of(optimizer), paged.describe()

    client.snapshot()
    crash(daemon, client)
    assert client.info()["memory_used"] == info["memory_limit"]
    assert (bits_of(optimizer), paged.describe()) == expected


@pytest.mark.large
def test_the_most_buffers_come_back_whatever_a_request_may_hold(keeping):
    daemon = keeping()
    client = daemon.client()
    names = [f"model.layers.{i}.weight" for i in range(100_000)]
    client.put_many(dict.fromkeys(names, np.float32([7])))
    client.define_optimizer("run", "sgd", names)
    daemon.flags += ("--max-structure", "4KiB")
    daemon.restart()
    client.accept_restart()
    assert client.optimizer("run").describe()["params"] == names
    assert client.get(names[-1]) == [7]


@pytest.mark.large
def test_a_header_past_the_stock_librarys_limit_is_saved(keeping, tmp_path):
    daemon = keeping("--host-memory", "4GiB")
    client = daemon.client()
    names = [f"{i:0255}" for i in range(30_000)]
    client.put_many(dict.fromkeys(names, np.float16([1])))
    many_arrays = {"amsgrad": True, "state": "blockwise8", "min_8bit_size": 0}
    described = client.define_optimizer("r" * 64, "adam", names, **many_arrays).describe()
    daemon.restart()
    with path_of(tmp_path, client.name).open("rb") as file:
        assert int.from_bytes(file.read(8), "little") > 100_000_000
    client.accept_restart()
    assert client.optimizer("r" * 64).describe() == described


@pytest.mark.large
def test_a_definition_of_any_length_is_saved(keeping):
    daemon = keeping("--host-memory", "4GiB", "--max-structure", "64MiB")
    client = daemon.client()
    names = [f"{i:05}" + '"' * 250 for i in range(70_000)]
    client.put_many(dict.fromkeys(names, np.float32([1])))
    client.define_optimizer("run", "sgd", names)
    daemon.restart()
    client.accept_restart()
    assert client.optimizer("run").describe()["params"] == names


def test_a_run_that_counts_past_what_an_import_takes_is_saved(keeping):
    daemon = keeping()
    client = daemon.client()
    optimizer = client.define_optimizer("run", "sgd", [client.zeros("w", 1, "f32")])
    header, data = split(optimizer.export_state())
    header["__metadata__"]["step"] = str(2**62)
    text = json.dumps(header).encode()
    client.import_optimizer("run", len(text).to_bytes(8, "little") + text + data).step({"w": [1]})
    daemon.restart()
    client.accept_restart()
    assert client.optimizer("run").steps == 2**62 + 1


def test_a_snapshot_holds_what_was_queued_before_it(keeping):
    daemon = keeping()
    client = daemon.client("default")
    client.put("a", np.eye(300) * 4)
    call = "/v1/ops/cholesky?a=@a&store.factor=factor"
    assert status_of(daemon, "POST", call, {"Prefer": "respond-async"}) == 202
    assert client.snapshot()["buffers"] == 2


def test_the_first_format_opens(keeping, tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    client = keeping().client("fixture")
    stock = safetensors.torch.load_file(FIXTURE)
    buffers = {name: x for name, x in stock.items() if not name.startswith("/")}
    restored = client.get_many(out={name: torch.empty_like(x) for name, x in buffers.items()})
    assert described(restored) == described(buffers)
    assert client.get("plain/i64").tolist() == [[1, 0, 1], [0, 1, 1]]
    assert client.mapping("adamw/w").slab_bytes > 0

    metadata = split(FIXTURE.read_bytes())[0]["__metadata__"]
    assert len(client.optimizers()) == 5
    for optimizer in client.optimizers():
        prefix = f"/optimizers/{optimizer.name}/"
        assert (optimizer.id, optimizer.steps) == (metadata[prefix + "id"], 3)
        state = {key.removeprefix(prefix): x for key, x in stock.items() if key.startswith(prefix)}
        assert described(safetensors.torch.load(optimizer.export_state())) == described(state)
        assert optimizer.step({f"{optimizer.name}/w": normal(0, 300)}).step == 4

    client.snapshot()
    assert split((tmp_path / FIXTURE.name).read_bytes())[0]["__metadata__"]["ttl/brief"] == "3600"


def test_numctl_takes_a_snapshot(keeping, tmp_path):
    daemon = keeping()
    daemon.client("cli").put("x", [1])
    command = [daemon.program.with_name("numctl"), "--url", daemon.url, "--client", "cli"]
    words = subprocess.run([*command, "snapshot"], capture_output=True, check=True).stdout.split()
    size = path_of(tmp_path, "cli").stat().st_size
    assert words == [
        b"buffers",
        b"1",
        b"optimizers",
        b"0",
        b"pruners",
        b"0",
        b"bytes",
        b"%d" % size,
    ]


def test_without_a_state_dir_there_are_none(client, numctl):
    with pytest.raises(numd.Conflict, match="--state-dir"):
        client.snapshot()
    assert "--state-dir" in numctl("snapshot", status=1).stderr
