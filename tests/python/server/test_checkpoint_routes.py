"""What a checkpoint holds, and how it comes back."""

import json
import random
from contextlib import closing

import numpy as np
import pytest
from owners import Owner, weights_at
from safetensors.numpy import load
from snapshot_files import split

DEFINITIONS = {
    "adamw": {"algorithm": "adamw"},
    "blank": {"algorithm": "sgd", "momentum": 0.9},
    "8-bit": {"algorithm": "adam", "state": "blockwise8", "min_8bit_size": 100},
    "paged": {"algorithm": "lion", "paged": True},
    "microadam": {"algorithm": "microadam", "m": 3, "lr": 0.01},
    "mfac": {"algorithm": "mfac", "m": 3, "lr": 0.01},
}
SIZES = (5000, 30)


@pytest.fixture
def owner(daemon, client):
    fresh = Owner(daemon, client.name).open()
    yield fresh
    fresh.expect("DELETE", "runs/run")
    fresh.leave()


def define(client, name, settings, sizes=SIZES):
    params = [client.zeros(f"{name}/{i}", size, "f32") for i, size in enumerate(sizes)]
    return client.define_optimizer(name, params=params, **settings)


def train(optimizer, steps, sizes=SIZES):
    for _ in range(steps):
        chance = np.random.default_rng(optimizer.steps)
        grads = [chance.standard_normal(size, np.float32) for size in sizes]
        optimizer.step({f"{optimizer.name}/{i}": grad for i, grad in enumerate(grads)})


def places(name, count=2):
    return {
        "tensors": {f"model/{i}": {"buffer": f"{name}/{i}"} for i in range(count)},
        "optimizers": {"optimizer": {"name": name, "keys": [f"state.{i}" for i in range(count)]}},
    }


@pytest.mark.parametrize("source", ["memory", "disk"])
def test_an_optimizer_resumes_bit_for_bit_under_another_name(keeping, source):
    daemon = keeping()
    owner, client, expected = Owner(daemon), daemon.client("alice"), {}
    for kind, settings in DEFINITIONS.items():
        first = define(client, kind, settings)
        train(first, 0 if kind == "blank" else 4)
        owner.open(kind).take(4, kind, tensors={}, metadata={"sources": places(kind)})
        train(first, 3)  # which must wait for the copy
        expected[kind] = first.steps, client.get_many(f"{kind}/")
    if source == "disk":
        daemon.restart()
        client.accept_restart()

    for kind, settings in DEFINITIONS.items():
        assert owner.steps(kind, source) == [4]
        second = define(client, f"new-{kind}", settings)
        owner.expect("POST", f"runs/{kind}/restore", places(second.name))
        assert second.describe()["id"] == second.id
        train(second := client.optimizer(second.name), 3)
        steps, weights = expected[kind]
        assert second.steps == steps
        for key, found in client.get_many(f"{second.name}/").items():
            assert np.array_equal(found, weights[key]), kind
    client.close()


def test_a_step_needs_no_room_beside_a_checkpoint_and_a_restore_none_beside_the_state(start_daemon):
    sizes = (6 << 20,)
    daemon = start_daemon("--memory", "100MiB")  # The weights, gradients and state take 96.
    owner, client = Owner(daemon).open(), daemon.client("alice")
    optimizer = define(client, "big", {"algorithm": "adam"}, sizes)
    client.put("big/0.grad", np.ones(sizes, np.float32))
    for step in range(1, 4):
        optimizer.step()
        weights = client.get("big/0")
        owner.take(step, tensors={}, metadata={"sources": places("big", 1)})
        optimizer.step()
        assert np.array_equal(owner.export(part="model")["0"], weights)
    owner.expect("POST", "runs/run/restore", places("big", 1))
    assert optimizer.describe()["step"] == 5
    assert np.array_equal(client.get("big/0"), weights)
    client.close()


def test_ranges_of_a_buffer_go_in_and_come_back_elsewhere(owner, client):
    data = np.random.default_rng(0).integers(0, 256, 40 << 20, np.uint8)
    client.put("from", data, mappable=True)
    client.zeros("to", data.size, "u8")
    ranges = {"a/long": (1001, 36 << 20), "a/short": (3, 5), "a/none": (data.size, 0)}
    sources = {k: {"buffer": "from", "offset": at, "shape": [n]} for k, (at, n) in ranges.items()}
    owner.take(1, tensors={"b/sent": np.array(7)}, metadata={"sources": {"tensors": sources}})
    client.delete("from")

    targets = {"a/long": {"buffer": "to", "offset": 77}, "a/short": {"buffer": "to"}}
    returned = owner.expect("POST", "runs/run/restore", {"tensors": targets, "return": ["b/sent"]})
    assert load(returned.body) == {"b/sent": 7}
    expected = np.zeros_like(data)
    expected[77:][: 36 << 20], expected[:5] = data[1001:][: 36 << 20], data[3:8]
    assert np.array_equal(client.get("to"), expected)


def test_exports(owner):
    tensors = {"model/w": weights_at(1), "models/other": weights_at(2), "shard/w": weights_at(3)}
    metadata = {"note": 'a "b"\n', "aliases": {"model/tied": "model/w"}, "sharded": ["shard"]}
    owner.take(9, tensors=tensors, metadata=metadata | {"format": "pt"})
    part = owner.export(part="model")
    assert part.keys() == {"w", "tied"}
    assert all(np.array_equal(each, weights_at(1)) for each in part.values())
    info = owner.expect("GET", "runs/run/checkpoint", view="info").json
    assert (info["step"], info["metadata"]["note"], info["metadata"]["format"]) == (
        9,
        'a "b"\n',
        "1",
    )
    assert info["tensors"]["model/w"] == {"dtype": "f32", "shape": [1000]}
    for query, words in [
        ({"part": "modle"}, "model, models, shard"),
        ({"part": "shard"}, "give the rank"),
        ({"step": 8}, "only of 9"),
    ]:
        assert words in owner.ask("GET", "runs/run/checkpoint", **query).json["error"]["message"]

    whole = owner.expect("GET", "runs/run/checkpoint").body
    owner.expect("POST", "runs/run/checkpoints", whole, step=10)
    again = owner.expect("GET", "runs/run/checkpoint").body
    assert split(again)[0]["__metadata__"] == split(whole)[0]["__metadata__"] | {"step": "10"}
    np.testing.assert_equal(load(again), load(whole))


def test_an_export_stays_whole_while_the_run_goes_on_and_is_removed(owner):
    size = 8 << 20
    owner.take(1, size=size)
    with closing(owner.send("GET", "runs/run/checkpoint")) as connection:
        reply = connection.getresponse()
        for step in range(2, 6):
            owner.take(step, size=size)
        owner.expect("DELETE", "runs/run")
        assert np.array_equal(load(reply.read())["model/w"], weights_at(1, size))
    assert owner.open().steps() == []


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ("{", "sources"),
        ({"tensor": {}}, '"tensors"'),
        ({"tensors": {"a": {"buffer": "absent"}}}, "absent"),
        ({"tensors": {"a": {"buffer": "o/1", "offset": 4}}}, "lie outside"),
        ({"tensors": {"a": {"buffer": "o/1", "offset": -4, "shape": [1]}}}, "lie outside"),
        ({"tensors": {"a": {"buffer": "o/1", "dtype": "f64"}}}, "lie outside"),
        ({"tensors": {"model/w": {"buffer": "o/1"}}}, "two tensors"),
        ({"tensors": {"a\n": {"buffer": "o/1"}}}, "control character"),
        ({"optimizers": {"o": {"name": "o", "keys": ["one"]}}}, "each of the 2"),
        ({"optimizers": {"o": {"name": "o", "keys": ["one", "one"]}}}, "two tensors"),
        ({"optimizers": {"o": {"name": "p"}}}, "no optimizer"),
    ],
)
def test_a_refused_checkpoint_costs_nothing(owner, client, sources, words):
    optimizer = define(client, "o", DEFINITIONS["adamw"])
    owner.take(1)
    owner.take(2)
    assert words in owner.try_take(1, metadata={"sources": sources}).json["error"]["message"]
    train(optimizer, 1)
    assert owner.steps() == [1, 2]


def test_a_restore_that_does_not_fit_changes_nothing(owner, client):
    train(define(client, "saved", DEFINITIONS["adamw"]), 2)
    owner.take(2, tensors={}, metadata={"sources": places("saved")})
    for name, kind, sizes in [
        ("fewer", "adamw", SIZES[:1]),
        ("larger", "adamw", (6000, 30)),
        ("coded", "8-bit", SIZES),
        ("lion", "paged", SIZES),
    ]:
        optimizer = define(client, name, DEFINITIONS[kind], sizes)
        before = optimizer.export_state(params=True)
        refusal = owner.ask("POST", "runs/run/restore", places(name, len(sizes)))
        assert refusal.code in ("conflict", "bad_argument")
        assert optimizer.export_state(params=True) == before


def test_what_is_kept_follows_a_model(keeping):
    chance = random.Random(16)
    daemon = keeping()
    owner = Owner(daemon).open()
    line = {}  # The tag of each step that has not been gone back behind.
    for turn in range(150):
        kept = owner.steps()
        after = chance.choice(kept) if kept and chance.random() < 0.2 else max(kept, default=0)
        step, disk = after + chance.randint(1, 9), chance.random() < 0.4
        line = {s: tag for s, tag in line.items() if s <= after} | {step: f"t{turn}"}
        owner.take(step, after=after, tag=line[step], disk=disk, metadata={"turn": turn})
        if chance.random() < 0.05:
            daemon.restart()
            owner.renew()
            owner.open()
        described = owner.describe()["checkpoints"]
        steps = [each["step"] for each in described]
        assert steps[-1] == step
        assert after not in kept[-2:] or steps[-2] == after
        assert all(line[each["step"]] == each["tag"] for each in described)
        some = chance.choice(described[-2:])
        info = owner.expect("GET", "runs/run/checkpoint", step=some["step"], view="info").json
        assert f"t{json.loads(info['metadata']['turn'])}" == some["tag"]
        assert owner.has_weights(some["step"])
