"""Optimizers of other processes: live ones, dead ones and silent ones."""

import gc
import os
import socket
import time

import numd.torch
import pytest
import torch
from snapshot_files import wait_until
from twins import adamw, assert_same, loss_of, make_model, weights_of

pytestmark = pytest.mark.large


def train_on_request(device, options):
    """Yields its count after each step, or the name of what the step raised."""
    loss_of(make_model(device), 0).backward()  # Starting CUDA must not count as silence.
    trainer = adamw(make_model(device), options)
    for batch in range(9):
        try:
            trainer.backward(batch)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad(set_to_none=False)
            yield trainer.optimizer.steps
        except numd.Error as error:
            yield type(error).__name__


def train_beside_children(options):
    """Forks one child that drops the optimizer, and one that outlives this process."""
    trainer = adamw(make_model("cpu"), options).train([0])  # A child must not touch CUDA.
    if not (child := os.fork()):
        del trainer
        os._exit(0)
    os.waitpid(child, 0)
    reader, writer = os.pipe()
    if not os.fork():
        os.close(writer)
        os.read(reader, 1)
        time.sleep(3)
        os._exit(0)
    yield trainer.train([1]).optimizer.steps


def test_a_second_person_who_pastes_the_line_changes_nothing(elsewhere, options, client, device):
    first = elsewhere(train_on_request, device, options)
    assert next(first) == 1
    stored = client.get_many()
    model = make_model(device, seed=1)
    before = weights_of(model)
    resume = {"map": None, "send": False}[options["transport"]]
    with pytest.raises(numd.InUse, match=f"{first.pid} on {socket.gethostname()}") as raised:
        adamw(model, options, resume=resume)
    assert raised.value.details["process"] == first.pid
    assert_same(weights_of(model), before)
    assert_same(client.get_many(), stored)
    assert next(first) == 2

    first.kill()
    with pytest.raises(numd.Exists):
        adamw(model, options)
    rerun = adamw(model, options, resume=True).train([2])
    assert_same(
        rerun.weights, adamw(make_model(device), options, name=None).train(range(3)).weights
    )


def test_an_unnamed_optimizer_is_freed_when_its_process_dies(elsewhere, client, device):
    trainer = elsewhere(train_on_request, device, {"client": client})
    assert (next(trainer), len(client.optimizers())) == (1, 1)
    trainer.kill()
    wait_until(lambda: client.info()["memory_used"] == 0)


def test_forked_children_neither_drop_a_claim_nor_hold_it(elsewhere, client, device):
    options = {"client": client, "name": "run"}
    parent = elsewhere(train_beside_children, options)
    assert next(parent) == 2
    with pytest.raises(numd.InUse):
        adamw(make_model(device), options, resume=True)
    parent.kill()
    assert adamw(make_model(device), options, resume=True).optimizer.steps == 2


def test_a_silent_owner_goes_on_unless_it_was_taken_over(elsewhere, start_daemon, device):
    client = start_daemon("--owner-timeout", "1").client()
    names = {"left": "left", "unnamed": None, "taken": "taken"}
    sleepers = {
        label: elsewhere(train_on_request, device, {"client": client, "name": name})
        for label, name in names.items()
    }
    assert [next(sleeper) for sleeper in sleepers.values()] == [1, 1, 1]
    for sleeper in sleepers.values():
        sleeper.suspend()
    time.sleep(1.1)
    left = {"client": client, "name": "left"}
    for refusal, more in [(numd.Exists, {}), (ValueError, {"lr": -1, "resume": False})]:
        with pytest.raises(refusal):
            adamw(make_model(device), left, **more)
    with pytest.raises(numd.Conflict):
        adamw(make_model(device, width=4), left, resume=True)
    heir = adamw(make_model(device), {"client": client, "name": "taken"}, resume=True)
    stored = client.get_many("torch/taken/")
    for sleeper in sleepers.values():
        sleeper.wake()
    assert [next(sleeper) for sleeper in sleepers.values()] == [2, 2, "Changed"]
    assert next(sleepers["taken"]) == "Changed"
    assert_same(client.get_many("torch/taken/"), stored)
    assert heir.train([1]).optimizer.steps == 2


def test_an_owner_that_is_silent_for_too_long_loses_its_memory(elsewhere, start_daemon, device):
    client = start_daemon("--owner-timeout", "1", "--owner-ttl", "1").client()
    sleeper = elsewhere(train_on_request, device, {"client": client})
    assert next(sleeper) == 1
    sleeper.suspend()
    wait_until(lambda: client.info()["memory_used"] == 0)
    sleeper.wake()
    assert next(sleeper) == "Changed"


def test_a_model_whose_optimizer_was_collected_does_not_follow_the_next_owner(
    options, device, elsewhere
):
    model = make_model(device)
    adamw(model, options).train([0])
    gc.collect()
    kept = [param.detach().clone() for param in model.parameters()]
    assert next(elsewhere(train_on_request, device, options | {"resume": True})) == 2
    assert all(map(torch.equal, model.parameters(), kept))
