"""Several workers of one run, as threads."""

import gc
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numd.torch
import pytest
import torch
from numd.torch import _world
from twins import Trainer, adamw, assert_same, checkpoint, load, loss_of, make_model, step_with_mean

TRANSPORTS = ["map", "send", "map"]
WORKERS = len(TRANSPORTS)


def together(act, trainers):
    """What act(worker, trainer) returned or raised, for each."""
    with ThreadPoolExecutor(len(trainers)) as pool:
        futures = [pool.submit(act, *pair) for pair in enumerate(trainers)]
    return [future.exception() or future.result() for future in futures]


def take_step(worker, trainer):
    trainer.train([WORKERS * trainer.optimizer.steps + worker])


def train(trainers, steps):
    for _ in range(steps):
        assert together(take_step, trainers) == [None] * WORKERS


def wait_until_waiting(client, workers):
    deadline = time.monotonic() + 20
    while client.optimizer("run").describe()["waiting"] != workers:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def join(client, device):
    """join(worker) gives that worker's trainer."""

    def make(worker, model=None, kind="AdamW", **more):
        model = model or make_model(device)
        options = {"lr": 0.01, "client": client, "name": "run", "transport": TRANSPORTS[worker]}
        options |= {"workers": WORKERS, "worker": worker, "timeout": 20}
        return Trainer(model, getattr(numd.torch, kind)(model.parameters(), **options | more))

    return make


@pytest.fixture
def team(join):
    return [join(worker) for worker in range(WORKERS)]


@pytest.fixture
def check(client, device):
    """check(trainers, steps) compares them with one trainer that is given the mean."""

    def compare(trainers, steps, kind="AdamW", **more):
        model = make_model(device)
        options = {"lr": 0.01, "client": client, "name": "alone", "resume": False}
        alone = Trainer(model, getattr(numd.torch, kind)(model.parameters(), **options | more))
        for step in range(steps):
            step_with_mean(alone, range(WORKERS * step, WORKERS * (step + 1)))
        for trainer in trainers:
            assert trainer.optimizer.steps == steps
            assert_same(trainer.weights, alone.weights)

    return compare


@pytest.mark.parametrize("kind", ["MicroAdam", "MFAC"])
def test_optimizers_with_a_window(join, check, kind):
    trainers = [join(worker, kind=kind, m=2) for worker in (2, 1, 0)][::-1]
    train(trainers, 3)
    check(trainers, 3, kind, m=2)


def test_workers_that_race_to_start_agree_on_one_model(client, join, device):
    for attempt in range(4):
        models = [make_model(device, seed) for seed in range(WORKERS)]
        seeds = [Trainer(model, None).weights for model in models]
        trainers = together(
            lambda worker, model, n=attempt: join(worker, model, name=f"r{n}"), models
        )
        winner = next(w for w in seeds if torch.equal(w[0], trainers[0].weights[0]))
        for trainer in trainers:
            assert_same(trainer.weights, winner)
    assert not [buffer for buffer in client.buffers() if "starting" in buffer.name]


def test_a_team_that_has_gone_is_taken_over_only_when_asked(join, check):
    train([join(worker) for worker in range(WORKERS)], 1)
    gc.collect()
    for worker in range(WORKERS):
        with pytest.raises(numd.Exists, match="resume=True"):
            join(worker)
    trainers = [join(0, resume=True), join(1), join(2)]
    train(trainers, 1)
    check(trainers, 2)


def test_a_worker_that_died_while_starting_is_outwaited(client, join, check):
    client.zeros("torch/run.starting", (), ttl=0.2)
    client.put("torch/run/0", torch.ones(16, 8))
    check([join(1)], 0)


def test_a_slow_starter_keeps_its_lease(client, monkeypatch):
    monkeypatch.setattr(_world, "_LEASE_SECONDS", 1.0)
    with _world.World(2, 0).starting(client, "run"):
        time.sleep(1.5)
        with pytest.raises(numd.Exists):
            client.zeros("torch/run.starting", (), replace=False)


def test_a_round_that_lacked_a_worker_is_redone(join, check):
    trainers = [join(worker, timeout=0.3) for worker in range(WORKERS)]
    for error in together(take_step, trainers[:2]):
        assert isinstance(error, numd.WorkersMissing)
        assert 2 in error.missing
    trainers[2] = join(2)
    trainers[2].backward(2)
    assert together(lambda _, trainer: trainer.optimizer.step(), trainers) == [None] * WORKERS
    check(trainers, 1)


def test_a_rerun_takes_back_the_step_that_it_left_waiting(client, join, team, check):
    train(team, 1)
    with ThreadPoolExecutor(2) as pool:
        former = pool.submit(team[0].train, [99])
        other = pool.submit(take_step, 1, team[1])
        wait_until_waiting(client, [0, 1])
        team[0] = join(0)
        assert isinstance(former.exception(), numd.Conflict)
        last = pool.submit(take_step, 2, team[2])
        wait_until_waiting(client, [1, 2])
        take_step(0, team[0])
        other.result(), last.result()
    check(team, 2)


def test_a_step_that_was_given_up_does_not_stay_in_the_round(client, join):
    impatient = numd.Client(client.url, client=client.name, timeout=1)
    with pytest.raises(numd.ConnectionFailed):
        take_step(0, join(0, client=impatient))
    assert client.optimizer("run").describe()["waiting"] == []


def test_a_worker_without_some_gradient_still_gets_those_weights(team):
    def step(worker, trainer):
        trainer.backward(worker)
        if worker:
            trainer.model[0].weight.grad = None
        trainer.optimizer.step()

    before = team[1].weights[0]
    assert together(step, team) == [None] * WORKERS
    assert not torch.equal(team[1].weights[0], before)
    assert_same(team[1].weights, team[0].weights)


def test_one_non_finite_gradient_is_raised_by_all(team, check):
    def step(worker, trainer):
        (loss_of(trainer.model, 0) * (math.nan if worker == 1 else 1)).backward()
        trainer.optimizer.step()

    assert all(isinstance(error, numd.NonFiniteGradient) for error in together(step, team))
    train(team, 1)
    check(team, 1)


@pytest.mark.parametrize("clamps", [False, True])
def test_one_overflow_makes_every_scaler_back_off(team, check, device, clamps):
    def run(worker, trainer):
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for attempt in range(3):
            trainer.optimizer.zero_grad()
            loss = loss_of(trainer.model, WORKERS * trainer.optimizer.steps + worker)
            scaler.scale(loss).backward()
            if (attempt, worker) == (1, 2):
                trainer.model[0].bias.grad[0] = math.inf
            if clamps:
                scaler.unscale_(trainer.optimizer)
                torch.nn.utils.clip_grad_value_(trainer.model.parameters(), 1e6)
            scaler.step(trainer.optimizer)
            scaler.update()
        return scaler.get_scale()

    assert together(run, team) == [512] * WORKERS
    check(team, 2)


def test_a_scaled_step_can_be_redone(join, check, device):
    trainers = [join(worker, timeout=0.1) for worker in range(WORKERS)]
    scalers = [torch.amp.GradScaler(device, init_scale=4) for _ in trainers]
    for worker, trainer in enumerate(trainers):
        scalers[worker].scale(loss_of(trainer.model, worker)).backward()
    with pytest.raises(numd.WorkersMissing):
        scalers[0].step(trainers[0].optimizer)
    trainers[2].optimizer = join(2, trainers[2].model).optimizer
    assert together(lambda i, each: scalers[i].step(each.optimizer), trainers) == [None] * WORKERS
    check(trainers, 1)


def test_a_checkpoint_takes_all_the_workers_back_and_loads_in_a_lone_trainer(
    team, check, client, device
):
    train(team, 1)
    saved = checkpoint(team[1])
    train(team, 1)
    loaded = threading.Barrier(WORKERS)

    def go_back(worker, trainer):
        load(trainer, saved)
        loaded.wait(20)
        take_step(worker, trainer)

    assert together(go_back, team) == [None] * WORKERS
    check(team, 2)
    check([load(adamw(make_model(device), {"client": client, "name": "lone"}), saved)], 1)


def test_what_workers_cannot_do_is_refused(client, join, team, device, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    for options, words in [
        ({"worker": None}, "0 to 2"),
        ({"workers": 1}, "0 to 0"),
        ({"workers": 0}, "count"),
        ({"workers": "env"}, "WORLD_SIZE"),
        ({"resume": False}, "discard"),
        ({"name": None}, "name"),
        ({"timeout": 0}, "timeout"),
    ]:
        with pytest.raises(ValueError, match=words):
            model = make_model(device)
            adamw(model, {"client": client, "name": "run", "workers": 3, "worker": 1} | options)
    with pytest.raises(numd.Conflict, match="workers=3"):
        join(1, workers=2)
    with pytest.raises(RuntimeError, match="no parameter has a gradient"):
        team[0].optimizer.step()
    with pytest.raises(RuntimeError, match="several workers"):
        team[0].optimizer.add_param_group({"params": make_model(device).parameters()})
    train(team, 1)
