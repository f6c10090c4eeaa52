"""Scripts that are run again, daemons that restart, and requests that break off."""

import numd.torch
import pytest
from numd.torch import _ownership
from numd.torch._gate import STREAM_WORDS, Gate
from numd.torch._resident import Resident
from snapshot_files import crash
from twins import Trainer, adamw, assert_same, checkpoint, fail_once, load, make_model, weights_of


def as_if_in_another_process():
    _ownership._owners.clear()


@pytest.mark.parametrize("then", ["map", "send"])
def test_rerun_carries_on(twins, options, device, then):
    pair = twins().train(range(3))
    pair.ours = adamw(make_model(device, seed=1), options, transport=then, resume=True)
    assert pair.ours.optimizer.steps == 3
    pair.check()
    pair.train(range(3, 6))


def test_a_name_that_has_stepped_is_not_taken_by_default(twins, options, device):
    pair = twins().train(range(2))
    model = make_model(device, seed=1)
    before = weights_of(model)
    with pytest.raises(numd.Exists, match=r"step 2.*Run.*resume=True.*resume=False"):
        adamw(model, options)
    assert_same(weights_of(model), before)
    pair.train(range(2, 4))


def test_a_name_that_has_not_stepped_starts_from_the_model(twins, options, device):
    adamw(make_model(device, seed=1, width=4), options)
    twins().train(range(2))


@pytest.fixture
def interrupted(options, device):
    """A checkpoint of step 2, and the weights of step 4, under a name that has reached step 3."""
    first = adamw(make_model(device), options).train(range(2))
    saved = checkpoint(first)
    first.train([2])
    return saved, adamw(make_model(device), options, name="unbroken").train(range(4)).weights


@pytest.mark.parametrize("way", [{"name": None}, {"resume": False}])
def test_the_usual_resume_from_a_checkpoint(interrupted, options, device, way):
    (weights, state), expected = interrupted
    model = make_model(device, seed=1)
    model.load_state_dict(weights)
    with pytest.raises(numd.Exists):
        adamw(model, options)
    rerun = adamw(model, options, **way)
    rerun.optimizer.load_state_dict(state)
    assert_same(rerun.train([2, 3]).weights, expected)


@pytest.mark.parametrize("through_data", [False, True])
def test_resumed_weights_take_only_their_own_state(interrupted, options, device, through_data):
    (weights, state), expected = interrupted
    model = make_model(device, seed=1)
    model.load_state_dict(weights)
    rerun = adamw(model, options, resume=True)
    rerun.optimizer.load_state_dict(rerun.optimizer.state_dict())  # as accelerate does
    model.load_state_dict(model.state_dict())  # as DDP's first broadcast does
    with pytest.raises(numd.Conflict, match=r"weights of step 3.*from step 2.*resume=False"):
        rerun.optimizer.load_state_dict(state)
    assert rerun.optimizer.steps == 3

    if through_data:
        for name, param in model.named_parameters():
            param.data.copy_(weights[name])
        rerun.optimizer.load_state_dict(state)
    else:
        load(rerun, (weights, state))
    assert_same(rerun.train([2, 3]).weights, expected)


def test_starting_anew(twins, options, device, client):
    adamw(make_model(device, width=4), options).train(range(3))
    options["resume"] = False
    assert twins().train(range(2)).ours.optimizer.steps == 2
    assert all(4 not in buffer.shape for buffer in client.buffers())


@pytest.mark.parametrize(
    ("other", "hyper", "words"),
    [
        (lambda device: make_model(device, width=4), {}, r"f32 \[16, 8\] in numd"),
        (lambda device: make_model(device).half(), {}, "f16"),
        (lambda device: make_model(device)[0], {}, "torch/run/2, which this model lacks"),
        (lambda device: make_model(device) + make_model(device), {}, "trains torch/run/4"),
        (make_model, dict(state="static8"), "state='fp32'"),
    ],
)
def test_another_model_is_refused(twins, options, device, other, hyper, words):
    pair = twins().train(range(2))
    model = other(device)
    before = weights_of(model)
    with pytest.raises(numd.Conflict, match=f"{words}.*resume=False"):
        adamw(model, options, resume=True, **hyper)
    assert_same(weights_of(model), before)
    pair.train(range(2, 4))


def test_bad_settings_discard_nothing(twins, options, device):
    pair = twins().train([0])
    with pytest.raises(ValueError, match="lr"):
        adamw(make_model(device), options, lr=-1, resume=False)
    pair.train([1])


@pytest.mark.parametrize("name", ["a//b", "a/..", "", "a\n", "é" * 121])
def test_bad_parameter_name_discards_nothing(twins, options, device, name):
    pair = twins().train([0])
    with pytest.raises(ValueError, match="cannot name a buffer"):
        numd.torch.AdamW([(name, make_model(device)[0].bias)], resume=False, **options)
    pair.train([1])


def test_discard_spares_a_run_that_another_trainer_has_started(twins, client):
    stale = twins().train([0]).ours.optimizer
    (replaced,) = client.optimizers()
    params = replaced.describe()["params"]
    replaced.delete()
    theirs = client.define_optimizer(replaced.name, "sgd", params)
    with pytest.raises(numd.Changed, match="another trainer"):
        stale.discard()
    assert theirs.describe()["params"] == params


def test_discard(twins, client):
    pair = twins().train([0])
    pair.ours.optimizer.discard()
    assert client.info()["memory_used"] == 0
    pair.check()


def test_set_up_without_room_leaves_nothing(start_daemon, device):
    client = start_daemon("--memory", "6MiB").client()
    with pytest.raises(numd.QuotaExceeded):
        adamw(make_model(device, width=40_000), dict(client=client, name="run"))
    assert client.buffers() == []


def test_crash_during_first_set_up(twins, options, device, monkeypatch):
    fail_once(monkeypatch, Resident, "_define", after=False)
    with pytest.raises(KeyboardInterrupt):
        adamw(make_model(device, seed=1, width=4), options)
    twins().train(range(2))


def test_rerun_adds_its_groups_again(options, device):
    def start(seed, **resume):
        model = make_model(device, seed)
        return Trainer(model, numd.torch.AdamW(model[0].parameters(), **options, **resume))

    def add_head(trainer):
        trainer.optimizer.add_param_group({"params": trainer.model[2].parameters()})
        return trainer

    expected = add_head(start(0).train([0])).train([1]).weights
    model = make_model(device, 1)
    with pytest.raises(numd.Exists, match="resume=True"):
        numd.torch.AdamW(model[0].parameters(), **options)
    assert_same(list(model.parameters()), list(make_model(device, 1).parameters()))

    rerun = start(1, resume=True)
    with pytest.raises(numd.Conflict, match="add_param_group"):
        rerun.train([2])
    assert_same(add_head(rerun).weights, expected)
    assert rerun.train([2]).optimizer.steps == 3


def interrupt_step(monkeypatch, device, options, *, after):
    is_queued = device in STREAM_WORDS and options["transport"] == "map"
    fail_once(
        monkeypatch, *((Gate, "queue") if is_queued else (numd.Optimizer, "step")), after=after
    )


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("repeat", [False, True])
def test_interrupted_step(twins, options, device, monkeypatch, applied, repeat):
    pair = twins().train([0])
    interrupt_step(monkeypatch, device, options, after=applied)
    with pytest.raises(KeyboardInterrupt):
        pair.ours.train([1])
    if repeat:
        pair.ours.optimizer.step()
    taken = applied or repeat
    assert pair.ours.optimizer.steps == 1 + taken
    pair.theirs.train([1] if taken else [])
    pair.train([2, 3])


def test_new_gradients_after_a_lost_reply_are_not_dropped(options, device, monkeypatch):
    model = make_model(device)
    optimizer = numd.torch.SGD([model[0].bias], lr=1.0, **options)
    expected = model[0].bias.detach() - 3
    model[0].bias.grad = model[0].bias.new_ones(16)
    interrupt_step(monkeypatch, device, options, after=True)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    model[0].bias.grad.mul_(2)
    optimizer.step()
    assert_same(model[0].bias.detach(), expected, 1e-6)


@pytest.mark.parametrize("ahead", [1, 2])
def test_steps_that_a_plain_handle_took_are_noticed(options, client, device, ahead):
    first = adamw(make_model(device), options)
    for _ in range(ahead):
        client.optimizer("run").step({"torch/run/1": [1] * 16})
    with pytest.raises(numd.StepMismatch):
        first.train([0])


def test_optimizer_that_a_plain_handle_replaced_refuses_its_trainer(options, client, device):
    old = adamw(make_model(device), options)
    saved = old.optimizer.state_dict()
    params = client.optimizer("run").describe()["params"]
    client.optimizer("run").delete()
    client.define_optimizer("run", "adamw", params)
    for use in (lambda: old.train([0]), lambda: old.optimizer.load_state_dict(saved)):
        with pytest.raises(numd.Changed, match="replaced the optimizer"):
            use()
    assert client.optimizer("run").steps == 0


@pytest.mark.parametrize("lost_reply", [False, True])
def test_run_that_was_started_anew_refuses_its_old_trainer(
    twins, options, device, monkeypatch, lost_reply
):
    old = adamw(make_model(device, seed=1), options)
    saved = old.optimizer.state_dict()
    if lost_reply:
        interrupt_step(monkeypatch, device, options, after=False)
        with pytest.raises(KeyboardInterrupt):
            old.train([0])
    as_if_in_another_process()
    options["resume"] = False
    pair = twins().train([0])
    old.model[0].bias.data.fill_(7)
    for _ in range(2):
        with pytest.raises(numd.Changed, match="taken it anew"):
            old.train([0])
    with pytest.raises(numd.Changed, match="taken it anew"):
        old.optimizer.load_state_dict(saved)
    pair.train([1])


@pytest.mark.parametrize("resume", [False, True])
def test_newer_optimizer_takes_over(options, device, resume):
    old = adamw(make_model(device), options).train([0])
    before = old.weights
    new = adamw(make_model(device, seed=1), options, resume=resume).train([1])
    for use in (old.optimizer.step, old.optimizer.state_dict, old.optimizer.discard):
        with pytest.raises(numd.Changed, match="newer optimizer"):
            use()
    assert new.train([2]).optimizer.steps == 2 + resume
    assert_same(old.weights, before)


def test_model_whose_optimizer_is_gone_keeps_its_weights(options, device):
    model = adamw(make_model(device), options).train([0]).model
    before = weights_of(model)
    adamw(make_model(device), options, resume=True).train([1])
    assert_same(weights_of(model), before)


def test_newer_optimizer_for_the_same_model(twins, options):
    pair = twins().train([0])
    pair.ours = adamw(pair.ours.model, options, resume=True)
    pair.train([1, 2])


def test_restarted_daemon(start_daemon, device):
    daemon = start_daemon()
    client = daemon.client()
    trainers = [
        adamw(make_model(device), dict(client=client, name=how, transport=how)).train([0])
        for how in ("map", "send")
    ]
    before = trainers[0].weights
    daemon.kill()
    daemon.start()
    for trainer in trainers * 2:
        with pytest.raises(numd.Restarted):
            trainer.train([1])
        assert_same(trainer.weights, before)
    client.accept_restart()
    assert adamw(trainers[0].model, dict(client=client, name="map")).train([1]).optimizer.steps == 1


def test_says_whether_it_starts_or_resumes(options, device, caplog):
    with caplog.at_level("INFO", "numd"):
        adamw(make_model(device), options).train(range(2))
        assert "starts fresh" in caplog.messages[-1]
        adamw(make_model(device), options, resume=True)
        assert "resumes at step 2" in caplog.messages[-1]


@pytest.mark.parametrize("transport", ["map", "send"])
def test_rerun_carries_on_from_a_snapshot(keeping, device, transport):
    daemon = keeping()
    options = dict(client=daemon.client(), name="run", transport=transport)
    first = adamw(make_model(device), options).train(range(3))
    options["client"].snapshot()
    expected = first.train(range(3, 6)).weights
    daemon.kill()
    daemon.start()

    as_if_in_another_process()
    options["client"] = daemon.client(options["client"].name)
    rerun = adamw(make_model(device, seed=1), options, resume=True)
    assert rerun.optimizer.steps == 3
    assert_same(rerun.train(range(3, 6)).weights, expected)


@pytest.mark.parametrize("transport", ["map", "send"])
def test_a_new_optimizer_resumes_a_restored_one(keeping, device, transport):
    daemon = keeping()
    client = daemon.client()
    expected = adamw(make_model(device), dict(client=client, name="other")).train(range(4)).weights
    options = dict(client=client, name="run", transport=transport)
    old = adamw(make_model(device), options).train(range(2))
    daemon.restart()
    client.accept_restart()
    assert_same(adamw(old.model, options, resume=True).train([2, 3]).weights, expected)


@pytest.mark.parametrize("transport", ["map", "send"])
@pytest.mark.parametrize("resume", [True, False])
def test_a_model_goes_back_to_an_older_snapshot_only_when_asked(keeping, device, transport, resume):
    daemon = keeping()
    client = daemon.client()
    options = dict(client=client, name="run", transport=transport)
    old = adamw(make_model(device), options).train(range(2))
    client.snapshot()
    saved = old.weights
    latest = old.train(range(2, 5)).weights
    crash(daemon, client)

    with pytest.raises(numd.Exists, match=r"at step 2.*resume=True.*resume=False"):
        adamw(old.model, options)
    with pytest.raises(numd.Restarted):
        old.train([5])
    assert_same(old.weights, latest)
    chosen = adamw(old.model, options | {"resume": resume})
    assert chosen.optimizer.steps == (2 if resume else 0)
    assert_same(chosen.weights, saved if resume else latest)


def test_a_model_does_not_take_the_weights_of_a_run_that_it_replaced(keeping, device):
    daemon = keeping()
    options = dict(client=daemon.client(), name="run")
    adamw(make_model(device), options).train(range(5))
    options["client"].snapshot()
    second = adamw(make_model(device, seed=1), options | {"resume": False}).train(range(2))
    latest = second.weights
    crash(daemon, options["client"])
    with pytest.raises(numd.Exists, match="at step 5"):
        adamw(second.model, options)
    assert_same(second.weights, latest)
