"""numd.Optimizer: its ways of giving gradients, its step numbers and its files."""

import numd
import numpy as np
import pytest
import torch


@pytest.fixture
def optimizer(client):
    """Subtracts each gradient from w = [1, 2] or b = [3]."""
    params = client.put_many({"w": np.float32([1, 2]), "b": np.float32([3])})
    return client.define_optimizer("run", "sgd", params.values(), lr=1)


def weights(client):
    return client.get("w").tolist(), client.get("b").tolist()


def test_defining_listing_and_deleting(client, optimizer):
    assert optimizer.step({"w": [3, 4]}) == numd.StepResult(1, True, 5)
    again = client.define_optimizer("run", "sgd", groups=[{"params": ["b", "w"], "lr": 0.5}])
    (group,) = again.describe()["groups"]
    assert (group["params"], group["lr"]) == (["b", "w"], 0.5)
    handles = [again, client.optimizer("run"), *client.optimizers()]
    assert [(handle.name, handle.steps) for handle in handles] == [("run", 1)] * 3
    with pytest.raises(numd.Conflict):
        client.define_optimizer("run", "adam", ["w", "b"])
    with pytest.raises(TypeError, match="list"):
        client.define_optimizer("other", "adam", "wb")
    with pytest.raises(numd.InUse):
        client.delete("w")
    optimizer.delete()
    assert client.optimizers() == [] and weights(client) == ([-2, -2], [3])


def test_every_way_to_give_gradients(client, optimizer):
    resident = client.put("w.grad", [1.0, 1.0])
    optimizer.step()
    optimizer.step({"w": resident, "b": torch.ones(1, dtype=torch.bfloat16)})
    optimizer.step({client.buffer("b"): np.ones(1, ">f2"), "w": None}, lr=torch.tensor(2.0))
    assert optimizer.step({"w": resident}, check=False, clip_norm=None).grad_norm is None
    for nothing in ({}, {"w": None}):
        with pytest.raises(numd.BadArgument, match="gradient"):
            optimizer.step(nothing)
    assert (optimizer.steps, weights(client)) == (4, ([-2, -1], [0]))
    assert len(client.buffers()) == 3


def test_arguments_too_long_for_a_query(client):
    params = client.put_many({f"p{i}": np.float32(0) for i in range(300)})
    optimizer = client.define_optimizer("run", "sgd", groups=[{"params": [p]} for p in params])
    optimizer.step(dict.fromkeys(params, -1), groups=[{"lr": i} for i in range(300)])
    assert client.get_many("p") == {str(i): i for i in range(300)}


def test_into(client, optimizer):
    into = {"w": torch.zeros(2, requires_grad=True), "b": np.zeros(1, "f4")}
    assert optimizer.step({"w": [3, 4]}, into=into) == numd.StepResult(1, True, 5)
    assert (into["w"].tolist(), into["b"].tolist()) == ([-2, -2], [3])
    optimizer.step({"b": [1]}, into={"b": into["b"]})
    assert into["b"].tolist() == [2]
    for bad in ({"b": np.zeros(2, "f4")}, {"b": np.zeros(1)}, {"c": into["b"]}):
        with pytest.raises(ValueError, match=r"'[bc]'"):
            optimizer.step({"b": [1]}, into=bad)
    assert optimizer.describe()["step"] == 2


def test_a_repeated_or_refused_step_changes_nothing(client, optimizer):
    optimizer.step({"w": [3, 4]}, momentum=0.9)
    before = optimizer.export_state(params=True)
    assert optimizer.step({"w": [1, 1]}, step=1) == numd.StepResult(1, False, 5)
    with pytest.raises(numd.StepMismatch) as caught:
        optimizer.step({"w": [1, 1]}, step=5)
    assert caught.value.step == 1
    for bad in (np.nan, np.inf, 1e300):
        with pytest.raises(numd.NonFiniteGradient):
            optimizer.step({"w": [1, 1], "b": [bad]})
    assert (optimizer.steps, optimizer.export_state(params=True)) == (1, before)


def test_a_step_whose_reply_is_lost_is_taken_once(client, optimizer, relay, relayed):
    handle, into = relayed.optimizer("run"), {"w": np.zeros(2, "f4"), "b": np.zeros(1, "f4")}
    relay.cut_reply("/step")
    assert handle.step({"b": [1]}) == numd.StepResult(1, True, 1)
    assert relay.count("/step") == 2

    relay.cut_reply("/step", after=300)
    with pytest.raises(numd.ConnectionFailed):
        handle.step({"b": [1]}, into=into)
    assert handle.step({"b": [1]}, into=into) == numd.StepResult(2, False, 1)
    assert into["b"].tolist() == client.get("b").tolist() == [1]


def test_a_step_that_is_cut_off_changes_nothing(client, relay, relayed):
    optimizer = client.define_optimizer("run", "adam", [client.zeros("w", 10_000, "f32")])
    before, handle = optimizer.export_state(params=True), relayed.optimizer("run")
    relayed.close()
    relay.cut_request("/step", after=30_000)
    with pytest.raises(numd.ConnectionFailed):
        handle.step({"w": np.ones(10_000, "f4")})
    assert (handle.steps, optimizer.export_state(params=True)) == (0, before)


def test_files(client, optimizer, relay, relayed, tmp_path):
    path = tmp_path / "state"
    optimizer.step({"b": [1]})
    optimizer.export_state(path, params=True)
    saved = optimizer.export_state(params=True)

    optimizer.step({"b": [1]})
    relay.cut_reply("/state", after=400)
    with pytest.raises(numd.ConnectionFailed):
        relayed.optimizer("run").export_state(path, params=True)
    with pytest.raises(FileNotFoundError):
        optimizer.export_state(tmp_path / "absent/state")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]

    with pytest.raises(numd.BadRequest):
        client.import_optimizer("run", saved[:-1])
    restored = client.import_optimizer("run", path, paged=True)
    assert (restored.steps, restored.describe()["paged"]) == (1, True)
    assert weights(client) == ([1, 2], [2])
