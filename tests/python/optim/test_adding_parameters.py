"""PUT /v1/optimizers/NAME/groups, through the handle's add_group and set_groups."""

from concurrent.futures import ThreadPoolExecutor

import numd
import numpy as np
import pytest
import safetensors.numpy
from numd._http import Request
from snapshot_files import wait_until

SIZES = {"a": 300, "b": 37, "c": 1}
SPARSE = dict(m=3, density=0.3, topk_block=8)
SETTINGS = {
    "sgd": dict(momentum=0.5),
    "adagrad": dict(initial_accumulator_value=2),
    "adamw": dict(state="blockwise8", min_8bit_size=16, paged=True),
    "microadam": SPARSE,
    "mfac": dict(m=3, damp=0.1),
    "sparse_mfac": dict(damp=0.1, **SPARSE),
}
every_family = pytest.mark.parametrize("algorithm", SETTINGS)


def put_weights(client, prefix=""):
    for name, size in SIZES.items():
        client.put(prefix + name, np.linspace(-1, 1, size, dtype="f4"))


def define(client, algorithm, params, name="run", **more):
    return client.define_optimizer(name, algorithm, params, lr=0.1, **SETTINGS[algorithm], **more)


def gradient(name, step):
    return np.random.default_rng([ord(name[-1]), step]).normal(size=SIZES[name[-1]]).astype("f4")


def train(optimizer, names, steps):
    for step in steps:
        optimizer.step({name: gradient(name, step) for name in names})


def values(client, names):
    return [client.get(name).tobytes() for name in names]


@every_family
def test_old_parameters_go_on_as_if_none_had_been_added(client, algorithm):
    put_weights(client), put_weights(client, "alone/")
    train(define(client, algorithm, ["alone/a"], "alone"), ["alone/a"], range(7))
    optimizer = define(client, algorithm, ["a"])
    train(optimizer, "a", range(2))
    optimizer.add_group(["b"], lr=0.2)
    train(optimizer, "ab", range(2, 4))
    optimizer.set_groups([{"params": ["c"]}, {"params": []}, *optimizer.describe()["groups"]])
    train(optimizer, "abc", range(4, 7))

    assert values(client, "a") == values(client, ["alone/a"])
    found = optimizer.describe()
    assert (found["id"], found["step"], found["params"]) == (optimizer.id, 7, ["c", "a", "b"])
    assert [group["lr"] for group in found["groups"]] == [0.1, 0.1, 0.1, 0.2]
    with pytest.raises(numd.InUse):
        client.delete("b")


@every_family
def test_a_new_parameter_starts_as_in_a_new_optimizer(client, algorithm):
    put_weights(client), put_weights(client, "alone/")
    train(define(client, algorithm, ["alone/b"], "alone"), ["alone/b"], range(2, 7))
    optimizer = define(client, algorithm, ["a"])
    train(optimizer, "a", range(2))
    optimizer.add_group(["b"])
    train(optimizer, "ab", range(2, 7))
    # M-FAC's rows lie in another order in the window, so its sums round otherwise.
    tolerance = 1e-5 if "mfac" in algorithm else 0
    np.testing.assert_allclose(
        client.get("b"), client.get("alone/b"), rtol=0, atol=tolerance, equal_nan=False
    )


@every_family
def test_a_snapshot_holds_what_was_added(keeping, algorithm):
    daemon = keeping()
    client = daemon.client()
    put_weights(client)
    optimizer = define(client, algorithm, ["a"])
    train(optimizer, "a", range(4))
    client.snapshot()
    optimizer.add_group(["b", "c"])
    client.snapshot()
    train(optimizer, "abc", range(4, 6))
    expected = values(client, "abc"), optimizer.export_state()
    daemon.kill()
    daemon.start()

    client = daemon.client(client.name)
    optimizer = client.optimizer("run")
    train(optimizer, "abc", range(4, 6))
    assert (values(client, "abc"), optimizer.export_state()) == expected


@pytest.mark.parametrize(
    ("algorithm", "groups", "error", "words"),
    [
        ("adamw", [["b"]], numd.Conflict, 'leave out "a"'),
        ("adamw", [["a"], ["b", "a"]], ValueError, "listed twice"),
        ("adamw", [["a"], ["b", "absent"]], numd.NotFound, "absent"),
        ("adamw", [["a"], ["b", "c"]], numd.InUse, '"other"'),
        ("adamw", [["a"], ["b", "whole"]], ValueError, "i32"),
        ("mfac", [["a", "b"]], numd.Conflict, "window of group 0 has begun"),
    ],
)
def test_a_refusal_changes_nothing(client, algorithm, groups, error, words):
    put_weights(client)
    client.put("whole", np.int32([1]))
    define(client, "sgd", ["c"], "other")
    optimizer = define(client, algorithm, ["a"])
    train(optimizer, "a", [0])
    before = optimizer.export_state(params=True), client.info()["memory_used"]
    with pytest.raises(error, match=words):
        optimizer.set_groups({"params": names} for names in groups)
    assert (optimizer.export_state(params=True), client.info()["memory_used"]) == before
    client.delete("b")


@pytest.mark.parametrize("body", [{"params": ["a"]}, {"groups": [{"params": ["a"]}], "lr": 1}, {}])
def test_the_body_holds_groups_alone(client, body):
    put_weights(client)
    define(client, "sgd", ["a"])
    with pytest.raises(numd.BadRequest, match="groups and no other key"):
        client._transport.json(Request.of_json("PUT", "/v1/optimizers/run/groups", body))


def test_a_window_that_has_not_begun_takes_parameters(client):
    put_weights(client)
    optimizer = define(client, "mfac", ["a"])
    optimizer.set_groups([{"params": ["b", "a"]}])
    assert safetensors.numpy.load(optimizer.export_state())["/group0:window"].shape == (3, 337)


def test_old_state_takes_no_second_room(start_daemon):
    client = start_daemon("--memory", "16MiB").client()
    for name, size in dict(old=1 << 20, small=1 << 10, large=1 << 19).items():
        client.put(name, np.zeros(size, "f4"))
    optimizer = client.define_optimizer("run", "adam", ["old"])
    optimizer.add_group(["small"])
    with pytest.raises(numd.QuotaExceeded):
        optimizer.add_group(["large"])
    assert optimizer.describe()["params"] == ["old", "small"]


def test_only_a_change_ends_the_round_in_which_workers_wait(client):
    put_weights(client)
    optimizer = define(client, "sgd", ["a"], workers=2)

    def take_step(worker, names):
        grads = {name: gradient(name, worker) for name in names}
        return client.optimizer("run").step(grads, worker=worker).step

    with ThreadPoolExecutor() as pool:
        first = pool.submit(take_step, 0, "a")
        wait_until(lambda: optimizer.describe()["waiting"] == [0])
        optimizer.set_groups([{"params": ["a"]}])
        assert optimizer.describe()["waiting"] == [0]
        optimizer.set_groups([{"params": ["a", "b"]}])
        with pytest.raises(numd.Conflict, match="other groups"):
            first.result()
        assert list(pool.map(take_step, (0, 1), ("ab", "ab"))) == [1, 1]


def test_another_handle_steps_the_grown_optimizer(client):
    put_weights(client)
    optimizer = define(client, "sgd", ["a"])
    into = {name: np.empty(SIZES[name], "f4") for name in "ab"}
    optimizer.step({"a": gradient("a", 0)}, into={"a": into["a"]})
    client.optimizer("run").add_group(["b"])
    optimizer.step({"a": gradient("a", 1)}, into={"a": into["a"]})
    optimizer.step({"b": gradient("b", 2)}, into=into)
    assert [array.tobytes() for array in into.values()] == values(client, "ab")


def test_a_handle_leaves_a_newer_optimizer_alone(client):
    put_weights(client)
    stale = define(client, "sgd", ["a"])
    stale.delete()
    newer = define(client, "sgd", ["a"])
    with pytest.raises(numd.Changed):
        stale.add_group(["b"])
    assert newer.describe()["params"] == ["a"]


@every_family
def test_adding_a_group_can_be_repeated(client, algorithm):
    put_weights(client)
    optimizer = define(client, algorithm, ["a"])
    optimizer.add_group(["b"], lr=0.2)
    optimizer.add_group(["c"])
    train(optimizer, "abc", range(2))
    before = optimizer.describe(), optimizer.export_state()
    optimizer.add_group(iter([client.buffer("b")]), lr=0.2)
    assert (optimizer.describe(), optimizer.export_state()) == before


def test_a_definition_with_more_parameters_is_told_how_to_add_them(client):
    put_weights(client)
    client.define_optimizer("run", "sgd", ["a"])
    with pytest.raises(numd.Conflict, match=r'"b".*PUT \S+/groups.*add_group.*delete it'):
        client.define_optimizer("run", "sgd", ["a", "b"])
    with pytest.raises(numd.Conflict, match=r'parameter "a"; to start anew'):
        client.define_optimizer("run", "sgd", ["b"])
