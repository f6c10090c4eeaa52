"""Checkpoints: numd's own, torch.optim's, and the format that users have on disk."""

import copy

import numd.torch
import pytest
import torch
from twins import Trainer, adamw, assert_same, checkpoint, load, make_model, step_by

CODES = torch.tensor([255, 127], dtype=torch.uint8)  # for 1 and 0
SCALES = torch.tensor([4.0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state", ["fp32", "blockwise8", "static8"])
def test_resumes_bit_for_bit(options, device, state, dtype):
    options |= dict(state=state, min_8bit_size=100, percentile_clipping=50)
    first = adamw(make_model(device).to(dtype), options).train(range(3))
    saved = checkpoint(first)
    second = adamw(make_model(device, seed=1).to(dtype), options, name="other", lr=5.0)
    assert load(second, saved).optimizer.steps == 3
    assert_same(second.train(range(3, 6)).weights, first.train(range(3, 6)).weights)


@pytest.mark.parametrize("state", ["fp32", "blockwise8", "static8"])
@pytest.mark.parametrize(
    ("kind", "hyper"),
    [
        ("LAMB", dict(amsgrad=True)),
        ("LARS", dict(lr=0.1, momentum=0.9)),
        ("RMSprop", dict(centered=True, momentum=0.5)),
        ("Adagrad", dict(initial_accumulator_value=0.5)),
        ("Lion", {}),
        ("AdEMAMix", {}),
    ],
)
def test_going_back_to_the_start(client, device, kind, hyper, state):
    model = make_model(device, width=40).bfloat16()
    options = dict(client=client, name="run", state=state, min_8bit_size=100)
    trainer = Trainer(model, getattr(numd.torch, kind)(model.parameters(), **hyper, **options))
    start = checkpoint(trainer)
    assert start[1]["state"] == {}
    expected = trainer.train(range(3)).weights
    assert load(trainer, start).optimizer.steps == 0
    assert_same(trainer.train(range(3)).weights, expected)


@pytest.mark.parametrize(
    ("kind", "hyper"),
    [("AdamW", {}), ("SGD", dict(momentum=0.9)), ("RMSprop", dict(lr=1e-3)), ("Adagrad", {})],
)
def test_moves_from_torch_and_back(twins, kind, hyper):
    pair = twins(kind, **hyper)
    pair.theirs.model[2].bias.requires_grad_(False)  # so that one parameter has no state
    load(pair.ours, checkpoint(pair.theirs.train(range(3))))
    pair.theirs.model[2].bias.requires_grad_(True)
    pair.train(range(3, 6))
    load(pair.theirs, checkpoint(pair.ours.train(range(6, 9))))
    pair.train(range(9, 12))


def test_loaded_weights_reach_numd_with_the_state(options, device):
    trainer = adamw(make_model(device), options).train(range(2))
    saved, expected = checkpoint(trainer), trainer.weights
    load(trainer.train(range(2, 4)), saved)
    rerun = adamw(make_model(device, seed=1), options, resume=True)
    assert rerun.optimizer.steps == 2
    assert_same(rerun.weights, expected)


def test_state_of_a_parameter_that_is_frozen_now(options, device):
    first = adamw(make_model(device), options).train(range(2))
    model = make_model(device, seed=1)
    model[0].requires_grad_(False)
    second = load(adamw(model, options, name="other"), checkpoint(first))
    model.requires_grad_(True)
    assert_same(second.train([2]).weights, first.train([2]).weights)


def test_format_1_opens(options, device):
    """Users have this on disk: it must load, unedited, in every release."""
    group = dict(lr=0.1, betas=(0.5, 0.75), eps=0.0, amsgrad=False, weight_decay=0.0, params=[0])
    group |= dict(maximize=False, max_unorm=0.0, percentile_clipping=100, skip_zeros=False)
    slots = dict(step=torch.tensor(1.0, dtype=torch.float64))
    slots |= dict(exp_avg=torch.tensor([1.0]), exp_avg_sq=torch.tensor([1.0]))
    header = dict(format=1, step=7, algorithm="adamw", state="fp32")
    header |= dict(min_8bit_size=4096, master=True)
    param = torch.zeros(1, device=device)
    optimizer = numd.torch.AdamW([param], **options)
    optimizer.load_state_dict({"state": {0: slots}, "param_groups": [group], "numd": header})
    param.grad = torch.full_like(param, -2.0)
    optimizer.step()
    assert optimizer.steps == 8
    assert param.item() == pytest.approx(0.1 * (0.5 / 0.75) / (1.75 / 0.4375) ** 0.5)


@pytest.mark.parametrize(
    ("version", "arrays"),
    [
        (1, {"momentum_buffer": CODES, "momentum_buffer.absmax": SCALES}),
        (2, {"momentum_buffer": {"codes": CODES, "absmax": SCALES}}),
    ],
)
def test_8_bit_state_of_each_format_opens(options, device, version, arrays):
    """Users have these on disk too."""
    group = dict(lr=1.0, momentum=0.5, dampening=0, nesterov=False, weight_decay=0, params=[0])
    group |= dict(maximize=False, max_unorm=0.0, percentile_clipping=100, skip_zeros=False)
    header = dict(format=version, step=7, algorithm="sgd", state="blockwise8")
    header |= dict(min_8bit_size=0, master=True)
    state = {0: {"step": torch.tensor(7.0, dtype=torch.float64), **arrays}}
    param = torch.zeros(2, device=device)
    optimizer = numd.torch.SGD([param], state="blockwise8", min_8bit_size=0, **options)
    optimizer.load_state_dict({"state": state, "param_groups": [group], "numd": header})
    step_by(optimizer, 1)
    assert (param.tolist(), optimizer.steps) == ([-3, -1], 8)


@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(("kind", "hyper"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_torch_cannot_take_8_bit_codes_for_values(client, device, kind, hyper, how):
    model = make_model(device)
    coded = dict(client=client, state="blockwise8", min_8bit_size=100)
    ours = Trainer(model, getattr(numd.torch, kind)(model.parameters(), **hyper, **coded))
    saved = checkpoint(ours.train([0]))
    assert saved[1]["numd"]["format"] == 2
    saved[1]["param_groups"][0] |= how
    theirs = load(Trainer(model, getattr(torch.optim, kind)(model.parameters(), **hyper)), saved)
    with pytest.raises((AttributeError, TypeError), match="dict"):
        theirs.train([1])
    assert_same(model.state_dict(), saved[0])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda saved: saved["numd"].update(format=3), "later numd"),
        (lambda saved: saved["numd"].update(algorithm="lion"), "algorithm='lion'"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"groups of \[3\]"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.zeros(3)), "exp_avg"),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), "exp_avg_sq"),
    ],
)
def test_unfit_state_changes_nothing(twins, spoil, words):
    pair = twins().train([0])
    saved = pair.ours.optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 1.0
    spoil(saved)
    pair.train([1])
    with pytest.raises(ValueError, match=words):
        pair.ours.optimizer.load_state_dict(saved)
    pair.train([2])


def test_copying_is_refused(options, device):
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(adamw(make_model(device), options).optimizer)


def test_unstepped_run_loads_without_room_for_two_states(start_daemon, device):
    options = dict(client=start_daemon("--memory", "88MiB").client(), name="run")
    param = torch.zeros(2048, 2048, device=device)
    param.grad = torch.ones_like(param)
    first = numd.torch.AdamW([param], **options)
    first.step()
    saved = first.state_dict()
    with pytest.raises(numd.QuotaExceeded):
        first.load_state_dict(saved)
    second = numd.torch.AdamW([param], resume=False, **options)
    second.load_state_dict(saved)
    assert_same(second.state_dict()["state"], saved["state"])
    second.step()
    assert second.steps == 2
