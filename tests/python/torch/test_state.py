"""`optimizer.state` reads as torch's does, and a write to it takes effect or raises."""

import copy
import gc
import random
import weakref
from collections import defaultdict

import numd.torch
import pytest
import torch
from twins import Trainer, Twins, adamw, assert_same, checkpoint, load, make_model, step_by
from window_rules import SMALL


@pytest.fixture
def sgd(options, device):
    """A parameter at -2.9 with a momentum of 1.9, and its optimizer."""
    param = torch.zeros(1, device=device)
    optimizer = numd.torch.SGD([param], lr=1, momentum=0.9, **options)
    step_by(optimizer, 1, 1)
    return param, optimizer


@pytest.fixture
def transfers(monkeypatch):
    """The names of the calls that have moved state."""
    calls = []
    for owner, name in ((numd.Optimizer, "export_state"), (numd.Client, "import_optimizer")):

        def counted(*arguments, name=name, real=getattr(owner, name), **keywords):  # noqa: B008
            calls.append(name)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)
    return calls


def move_as_lightning_does(optimizer, device):
    for slots in optimizer.state.values():
        for slot, value in slots.items():
            if slot != "step":
                slots[slot] = value.to(device, copy=True)


def test_clear_reaches_the_daemon_at_once(sgd, options):
    param, optimizer = sgd
    optimizer.state.clear()
    assert optimizer.state == optimizer.state_dict()["state"] == {}
    rerun = numd.torch.SGD([param], lr=1, momentum=0.9, resume=True, **options)
    step_by(rerun, 0)
    assert (param.item(), rerun.steps) == (pytest.approx(-2.9), 3)


def test_setstate_resets_the_state(sgd):
    param, optimizer = sgd
    optimizer.__setstate__({"state": defaultdict(dict)})
    step_by(optimizer, 0)
    assert param.item() == pytest.approx(-2.9)


def test_adagrad_has_its_sums_before_the_first_step(options, device):
    param = torch.zeros(1, device=device, requires_grad=True)
    optimizer = numd.torch.Adagrad([param], lr=0.1, **options)
    for slots in optimizer.state.values():
        slots["sum"].fill_(99)
    step_by(optimizer, 1)
    assert param.item() == pytest.approx(-0.01)


def put_back_after_clearing(optimizer, param):
    kept = dict(optimizer.state)
    optimizer.state.clear()
    optimizer.state.update(kept)


def put_back_after_replacing(optimizer, param):
    kept, optimizer.state = optimizer.state, defaultdict(dict)
    optimizer.state = kept


def put_back_after_deleting(optimizer, param):
    kept = optimizer.state[param]
    del optimizer.state[param]
    optimizer.state[param] = kept


def fill_after_assigning(optimizer, param):
    slots = optimizer.state[param] = {}
    slots["step"] = torch.tensor(1.0)
    slots["exp_avg"], slots["exp_avg_sq"] = torch.ones_like(param), torch.ones_like(param)


WRITES = [
    lambda optimizer, param: optimizer.state.clear(),
    lambda optimizer, param: setattr(optimizer, "state", defaultdict(dict)),
    lambda optimizer, param: setattr(optimizer, "state", optimizer.state),
    lambda optimizer, param: optimizer.state.pop(param),
    lambda optimizer, param: optimizer.state.update({param: {}}),
    lambda optimizer, param: optimizer.state.update({param: optimizer.state.pop(param)}),
    lambda optimizer, param: optimizer.state[param].clear(),
    lambda optimizer, param: optimizer.state[param].update(exp_avg=torch.ones_like(param)),
    lambda optimizer, param: optimizer.state[param]["exp_avg"].zero_(),
    lambda optimizer, param: optimizer.state[param]["exp_avg"].data[0].add_(param.data[0]),
    lambda optimizer, param: optimizer.state[param]["step"].add_(5),
    lambda optimizer, param: [slots["exp_avg_sq"].mul_(4) for slots in optimizer.state.values()],
    lambda optimizer, param: move_as_lightning_does(optimizer, param.device),
    put_back_after_clearing,
    put_back_after_replacing,
    put_back_after_deleting,
    fill_after_assigning,
]


@pytest.mark.parametrize("seed", range(3))
def test_any_writes_do_what_they_do_in_torch(twins, seed):
    rng, pair = random.Random(seed), twins()
    for trainer in pair:
        step_by(trainer.optimizer, 1)
    held = [[], []]
    for write in rng.sample(WRITES * 2, 2 * len(WRITES)):
        first, second = rng.sample(range(4), 2)
        holds, saves = rng.random() < 0.3, rng.random() < 0.3
        grad = rng.choice([-2, -1, 0.5, 3])
        for trainer, kept in zip(pair, held, strict=True):
            params, optimizer = list(trainer.model.parameters()), trainer.optimizer
            if holds:
                kept[:] = [optimizer.state[params[second]]["exp_avg"].data]
            write(optimizer, params[first])
            if saves:
                optimizer.state_dict()
            for tensor in kept:
                tensor.mul_(0.5)
            step_by(optimizer, grad)
        pair.check()
        theirs, ours = (
            [dict(trainer.optimizer.state[param]) for param in trainer.model.parameters()]
            for trainer in pair
        )
        torch.testing.assert_close(ours, theirs, check_dtype=False)
        torch.testing.assert_close(*held)
        del ours, theirs


def test_reads_as_a_dict(options, device):
    trainer = adamw(make_model(device), options)
    state, param = trainer.optimizer.state, trainer.model[0].bias
    assert not state
    assert (state.get(param), state.pop(param, 7), param in state) == (None, 7, False)
    slots = state[param]
    assert slots == {}
    trainer.train(range(2))
    assert len(state) == 4
    assert (sorted(slots), slots["step"]) == (["exp_avg", "exp_avg_sq", "step"], 2)
    copied = copy.deepcopy(slots)
    assert type(copied) is dict
    assert repr(slots) == repr(copied)
    trainer.train([2])
    assert (slots["step"], copied["step"]) == (3, 2)


def test_only_writes_and_held_tensors_cost_a_step_anything(sgd, transfers, caplog):
    param, optimizer = sgd
    slots = optimizer.state[param]
    with torch.inference_mode():
        assert slots["momentum_buffer"].item() == pytest.approx(1.9)
    move_as_lightning_does(optimizer, "cpu")
    step_by(optimizer, 0, 0)
    assert transfers == ["export_state"]

    held = slots["momentum_buffer"]
    step_by(optimizer, 0, 0)
    assert held is slots["momentum_buffer"]
    assert held.item() == pytest.approx(1.9 * 0.9**4)
    assert caplog.text.count("keep a clone()") == 1
    del held
    transfers.clear()
    step_by(optimizer, 0, 0)
    assert transfers == []


def test_a_loop_over_the_state_does_not_gather_it(options, device):
    trainer = adamw(make_model(device), options).train([0])
    seen = [weakref.ref(slots["exp_avg"]) for slots in trainer.optimizer.state.values()]
    assert [each() is not None for each in seen] == [False, False, True, True]


def test_state_given_before_the_first_step(options, device):
    param = torch.zeros(1, device=device)
    optimizer = numd.torch.SGD([param], lr=1, momentum=0.5, **options)
    trainer = Trainer(torch.nn.ParameterList(), optimizer)
    start = checkpoint(trainer)
    optimizer.state[param].update(momentum_buffer=torch.full_like(param, 4), step=0)
    given = checkpoint(trainer)
    assert load(trainer, start).optimizer.state == {}
    step_by(load(trainer, given).optimizer, 1)
    assert param.item() == -3


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda slots: slots.update(note=torch.ones(1)), "note"),
        (lambda slots: slots.update(note="mine"), "note"),
        (lambda slots: slots.update(step=1.5), "whole number"),
        (lambda slots: slots.update(exp_avg=torch.ones(3)), "exp_avg"),
        (lambda slots: slots.pop("exp_avg_sq"), "exp_avg_sq"),
    ],
)
def test_an_unfit_write_raises_and_is_undone(client, device, write, words):
    pair = Twins(device, dict(client=client, name="run")).train([0])
    write(pair.ours.optimizer.state[pair.ours.model[0].bias])
    with pytest.raises(ValueError, match=f"undone.*{words}"):
        pair.ours.optimizer.step()
    pair.train([1])


def test_keys_are_parameters_and_entries_are_dicts(sgd):
    param, optimizer = sgd
    with pytest.raises(KeyError, match="parameters"):
        optimizer.state["counter"] = {}
    with pytest.raises(KeyError, match="parameters"):
        optimizer.state = {param.clone(): {}}
    with pytest.raises(TypeError, match="dict"):
        optimizer.state[param] = None
    assert optimizer.state[param]["momentum_buffer"].item() == pytest.approx(1.9)


@pytest.mark.parametrize(
    ("kind", "hyper", "slot"),
    [
        ("Adam", dict(state="blockwise8", min_8bit_size=0), "exp_avg"),
        ("MicroAdam", SMALL["microadam"], "error"),
        ("MFAC", SMALL["mfac"], "window"),
    ],
)
def test_coded_state_and_windows_are_cleared_whole(client, device, kind, hyper, slot):
    def make(name):
        model = make_model(device)
        optimizer = getattr(numd.torch, kind)(model.parameters(), client=client, name=name, **hyper)
        return Trainer(model, optimizer)

    used, fresh = make("used").train(range(2)), make("fresh")
    used.optimizer.state[used.model[0].weight][slot].zero_()
    with pytest.raises(ValueError, match=f"{slot} can only be changed together with"):
        used.optimizer.step()
    used.optimizer.state.clear()
    fresh.model.load_state_dict(used.model.state_dict())
    assert_same(used.train([2, 3]).weights, fresh.train([2, 3]).weights, 1e-6)


def test_a_write_outlasts_a_failure_to_send_it(sgd, monkeypatch):
    def unreachable(*arguments, **keywords):
        raise numd.ConnectionFailed("unreachable")

    param, optimizer = sgd
    held = optimizer.state[param]["momentum_buffer"].fill_(10)
    with monkeypatch.context() as patch:
        patch.setattr(numd.Client, "import_optimizer", unreachable)
        with pytest.raises(numd.ConnectionFailed):
            step_by(optimizer, 0)
    with monkeypatch.context() as patch:
        patch.setattr(numd.Optimizer, "export_state", unreachable)
        step_by(optimizer, 0)
    assert param.item() == pytest.approx(-11.9)
    held.add_(1)
    with pytest.raises(RuntimeError, match="out of reach"):
        optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].item() == pytest.approx(9)


def test_a_write_does_not_undo_another_trainers_step(sgd, client):
    param, optimizer = sgd
    optimizer.state[param]["momentum_buffer"].zero_()
    client.optimizer("run").step({"torch/run/0": [1]})
    with pytest.raises(numd.StepMismatch):
        step_by(optimizer, 0)
    assert client.optimizer("run").steps == 3


def test_a_discarded_run_has_no_state_and_saves_none(sgd):
    _, optimizer = sgd
    assert optimizer.state
    optimizer.discard()
    assert optimizer.state == {}
    with pytest.raises(numd.NotFound):
        optimizer.state_dict()


def test_a_worker_cannot_write_alone(options, device):
    trainer = adamw(make_model(device), options, workers=2, worker=0)
    trainer.optimizer.state.clear()  # There is nothing to clear yet.
    trainer.optimizer.state[trainer.model[0].bias]["step"] = 1
    with pytest.raises(ValueError, match="several workers"):
        trainer.optimizer.state_dict()


def test_state_does_not_keep_the_optimizer_alive(options, device):
    trainer = adamw(make_model(device), options).train([0])
    assert trainer.optimizer.state
    reference = weakref.ref(trainer.optimizer)
    gc.disable()
    try:
        del trainer
        assert reference() is None
    finally:
        gc.enable()


def test_an_entry_can_be_rebuilt_by_its_type(options, device):
    """Lightning 2.2 moves the state between devices in this way."""
    optimizer = adamw(make_model(device), options).train([0]).optimizer
    for param, entry in optimizer.state.items():
        optimizer.state[param] = type(entry)({key: 2 * value.cpu() for key, value in entry.items()})
    assert {entry["step"].item() for entry in optimizer.state_dict()["state"].values()} == {2}
