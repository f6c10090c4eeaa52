"""State files of the optimizers that keep a window."""

import itertools
from contextlib import closing
from http.client import HTTPConnection

import numd
import numpy as np
import pytest
import safetensors.torch
import torch
from drawing import draw
from window_rules import SMALL, bits_of, define, metadata_of, normal, state_of

PARAMS = {
    "f32": (torch.float32, (3, 67)),
    "f16": (torch.float16, (129,)),
    "empty": (torch.float32, (0,)),
    "bf16": (torch.bfloat16, (700,)),
    "group0": (torch.bfloat16, ()),
}
VARIANTS = [
    ("microadam", {}),
    ("microadam", {"alpha": 0.1, "m": 7, "master": True}),
    ("mfac", {}),
    ("mfac", {"m": 7, "master": True}),
    ("sparse_mfac", {"m": 7}),
    ("sparse_mfac", {"state_dtype": "bf16", "master": True}),
]


def take_steps(optimizer, count):
    for _ in range(count):
        optimizer.step(draw(PARAMS, optimizer.steps + 1))
    return optimizer


def define_model(client, algorithm, **changes):
    client.put_many(draw(PARAMS, 0))
    names = list(PARAMS)
    groups = [{"params": names[:3], "weight_decay": 0.1 / 3}, {"params": []}, {"params": names[3:]}]
    return client.define_optimizer("run", algorithm, groups=groups, **SMALL[algorithm] | changes)


def test_resuming_after_a_restart_is_exact(start_daemon):
    daemon, runs = start_daemon(), []
    for (algorithm, changes), paged in itertools.product(VARIANTS, [False, True]):
        with daemon.client() as client:
            optimizer = take_steps(define_model(client, algorithm, paged=paged, **changes), 5)
            file = optimizer.export_state(params=True)
            runs.append((file, bits_of(take_steps(optimizer, 5)), optimizer.describe()))
            assert all(tensor.isfinite().all() for tensor in state_of(optimizer).values())
            assert not paged or runs[-1][1] == runs[-2][1]

    daemon.restart()
    for file, bits, description in runs:
        with daemon.client() as client:
            optimizer = take_steps(client.import_optimizer("run", file), 5)
            assert bits_of(optimizer) == bits
            assert optimizer.describe() | {"id": None} == description | {"id": None}


@pytest.mark.parametrize("algorithm", SMALL)
def test_rows_not_yet_written_are_zeros(client, algorithm):
    for size in 2 ** np.arange(6, 17):  # so that freed memory is not zero by chance
        client.delete(client.put("litter", np.full(size, 255, np.uint8)))
    optimizer = define(client, algorithm, normal(0, 500), **SMALL[algorithm] | {"m": 9})
    for grad in normal(1, 2, 500):
        optimizer.step({"w": grad})

    windows = {name: tensor for name, tensor in state_of(optimizer).items() if tensor.dim() == 2}
    assert len(windows) == (3 if algorithm == "sparse_mfac" else 2)
    for name, tensor in windows.items():
        assert tensor[:2].any(dim=1).all()
        assert not tensor[2:].any()
        assert not (name.endswith("gram") and tensor[:, 2:].any())


@pytest.mark.large
def test_a_download_has_the_window_as_it_was_before_later_steps(client):
    grads = normal(1, 2, 100_000)
    optimizer = define(client, "mfac", np.zeros_like(grads[0]), m=80)  # more than sockets hold
    optimizer.step({"w": grads[0]})
    before = optimizer.export_state()
    with closing(HTTPConnection(client.url.removeprefix("http://"))) as connection:
        connection.request("GET", "/v1/optimizers/run/state", None, {"X-Numd-Client": client.name})
        download = connection.getresponse()
        optimizer.step({"w": grads[1]})
        assert download.read() == before


def set_index(row, slot, value):
    def spoil(state, owner):
        indices = state[f"{owner}:window.indices"]
        indices[row, slot] = value(indices[row])

    return spoil


def swap_indices(state, owner):
    indices = state[f"{owner}:window.indices"]
    indices[0, [2, 3]] = indices[0, [3, 2]]


def set_count(value, name=None):
    return lambda state, owner: state[f"{name or owner}:step"].fill_(value)


def drop(array):
    return lambda state, owner: state.pop(f"{owner}:{array}")


def cut_window(state, owner):
    state[f"{owner}:window"] = state[f"{owner}:window"][1:].clone()


def add(name):
    return lambda state, _: state.update({name: torch.tensor(2)})


# Both owners end in a short block; a whole one has seven slots.
OWNERS = {"microadam": "bf16", "sparse_mfac": "/group2"}
INDICES = r':window.indices" in the state file: entry '
DAMAGE = [
    (set_index(1, 6, lambda _: 64), INDICES + "6 of row 1 .* 64, which is outside"),
    (set_index(0, 0, lambda _: -1), INDICES + "0 of row 0 .* 65535, which is outside"),
    (set_index(1, -1, lambda _: 62), INDICES + r"\d+ of row 1 .* outside its block of 6[01]"),
    (set_index(1, 9, lambda row: row[8]), INDICES + "9 of row 1 .* repeated"),
    (swap_indices, INDICES + "3 of row 0 .* out of order"),
    (set_count(3), ':step" in the state file is 3, but .* 2'),
    (set_count(-1), ':step" .* no count'),
    (cut_window, ':window" .* is needed'),
    *((drop(array), f':{array}"') for array in ("step", "window", "window.indices", "error")),
]
REFUSALS = [
    *((name, spoil, owner + words) for name, owner in OWNERS.items() for spoil, words in DAMAGE),
    ("microadam", add("/group0:step"), "none of the parameters"),
    ("mfac", set_count(1, "f16"), '"f16:step" in the state file is 1'),
    ("mfac", set_count(1, "/group0"), '"/group0:step" in the state file is 1'),
    ("mfac", drop("gram"), 'lacks "/group2:gram"'),
    ("mfac", add("/group3:step"), "none of the parameters or groups"),
    ("mfac", add("/group00:step"), "none of the parameters or groups"),
    ("mfac", add("/group0:error"), "no such state"),
    ("mfac", add("f32:window"), "no such state"),
]


@pytest.mark.parametrize(("algorithm", "spoil", "words"), REFUSALS)
def test_a_refused_import_harms_nobody(daemon, client, algorithm, spoil, words):
    optimizer = take_steps(define_model(client, algorithm), 2)
    file = optimizer.export_state(params=True)
    state = safetensors.torch.load(file)
    spoil(state, OWNERS.get(algorithm, "/group2"))
    spoiled = safetensors.torch.save(state, metadata_of(file))

    with daemon.client() as other:
        neighbour = take_steps(define_model(other, algorithm), 3)
        take_steps(optimizer, 1)
        with pytest.raises(numd.BadArgument, match=words):
            client.import_optimizer("run", spoiled)
        assert bits_of(take_steps(optimizer, 2)) == bits_of(take_steps(neighbour, 2))
        neighbour.delete()
        for buffer in other.buffers():
            other.delete(buffer)


@pytest.mark.parametrize("algorithm", OWNERS)
def test_rows_not_yet_written_are_never_read(client, algorithm):
    optimizer = take_steps(define_model(client, algorithm), 1)
    file = optimizer.export_state(params=True)
    expected = bits_of(take_steps(optimizer, 2))

    state = safetensors.torch.load(file)
    state[f"{OWNERS[algorithm]}:window.indices"][1:] = -1
    state[f"{OWNERS[algorithm]}:window"][1:] = torch.nan
    resumed = client.import_optimizer("run", safetensors.torch.save(state, metadata_of(file)))
    assert bits_of(take_steps(resumed, 2)) == expected
