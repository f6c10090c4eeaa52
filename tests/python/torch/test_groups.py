"""Every key of torch's groups is honoured or refused, however it gets there."""

import itertools

import numd.torch
import numpy as np
import pytest
import torch
from twins import Twins, assert_same, checkpoint, load, step_by, through_a_file

DECOUPLED = "decoupled_weight_decay"
DECAY = dict(lr=0.1, weight_decay=0.1)
has_the_key = pytest.mark.skipif(
    DECOUPLED not in torch.optim.Adam([torch.zeros(1)]).defaults, reason="this torch lacks the key"
)

# A value other than the default for each of torch's keys.
OTHER = dict(lr=0.003, betas=(0.5, 0.6), eps=0.01, weight_decay=0.3, momentum=0.4, dampening=0.3)
OTHER |= dict(alpha=0.5, lr_decay=0.2, initial_accumulator_value=0.4)
OTHER |= dict.fromkeys(("nesterov", "maximize", "amsgrad", "centered", DECOUPLED), True)
OTHER |= dict.fromkeys(("foreach", "fused", "capturable", "differentiable"), True)
BASE = {
    "SGD": dict(momentum=0.9),
    "Adam": dict(weight_decay=0.1),
    "AdamW": {},
    "RMSprop": dict(lr=1e-3),
    "Adagrad": {},
}


@pytest.fixture
def options(client):
    return dict(client=client, name="run", resume=False)


@pytest.fixture
def param(device):
    return torch.ones(1, device=device)


def decayed(optimizer):
    """0.99 if the decay is decoupled, and 0.9 if it is not."""
    param = optimizer.param_groups[-1]["params"][0].fill_(1)
    step_by(optimizer, 0)
    return round(param.item(), 5)


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
@pytest.mark.parametrize(("value", "expected"), [(True, 0.99), (False, 0.9)])
def test_decoupled_decay_in_a_group(options, param, kind, value, expected):
    optimizer = getattr(numd.torch, kind)([{"params": param, DECOUPLED: value}], **DECAY, **options)
    optimizer.load_state_dict(optimizer.state_dict())
    assert decayed(optimizer) == expected
    optimizer.add_param_group({"params": param.clone(), DECOUPLED: not value})
    assert decayed(optimizer) == {0.99: 0.9, 0.9: 0.99}[expected]


@has_the_key
@pytest.mark.parametrize("modules", [*itertools.product([torch.optim, numd.torch], repeat=2)])
def test_decoupled_decay_in_a_state_dict(options, param, modules):
    def make(module, kind, hyper):
        own = options if module is numd.torch else {}
        return getattr(module, kind)([param], **hyper, **DECAY, **own)

    kinds = [("Adam", {}), ("Adam", {DECOUPLED: True}), ("AdamW", {})]
    for source, target in itertools.product(kinds, repeat=2):
        saved = through_a_file(make(modules[0], *source).state_dict())
        optimizer = make(modules[1], *target)
        optimizer.load_state_dict(saved)
        assert decayed(optimizer) == (0.9 if source == kinds[0] and target != kinds[2] else 0.99)


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize(("algorithm", "expected"), [("adamw", 0.99), ("adam", 0.9)])
def test_format_1_without_the_key_decays_as_its_algorithm(
    options, param, algorithm, expected, decoupled
):
    optimizer = numd.torch.Adam([param], decoupled_weight_decay=decoupled, **options)
    header = dict(format=1, step=0, algorithm=algorithm, state="fp32")
    optimizer.load_state_dict(dict(state={}, param_groups=[dict(DECAY, params=[0])], numd=header))
    assert decayed(optimizer) == expected


def between_steps(optimizer, key, value):
    optimizer.param_groups[0][key] = value


def by_loading(optimizer, key, value):
    saved = optimizer.state_dict()
    saved["param_groups"][0][key] = value
    optimizer.load_state_dict(saved)


def by_adding(optimizer, key, value):
    param = optimizer.param_groups[0]["params"][0].clone().requires_grad_()
    optimizer.add_param_group({"params": param, key: value})


@pytest.mark.parametrize("change", [between_steps, by_loading])
@pytest.mark.parametrize("kind", BASE)
def test_each_key_of_torchs_is_honoured(options, device, kind, change):
    for key in getattr(torch.optim, kind)([torch.zeros(1)]).defaults:
        if key in ("capturable", "differentiable"):
            continue
        # torch can only turn these off, as it makes their slots at the first step.
        on = key in ("amsgrad", "centered") or (kind, key) == ("RMSprop", "momentum")
        pair = Twins(device, options, kind, **BASE[kind] | ({key: OTHER[key]} if on else {}))
        value = type(OTHER[key])(0) if on else OTHER[key]
        change(pair.train([0]).ours.optimizer, key, value)
        if key not in ("foreach", "fused"):
            change(pair.theirs.optimizer, key, value)
        if (key, change) == ("initial_accumulator_value", between_steps):
            with pytest.raises(ValueError, match=key):
                pair.ours.optimizer.step()
        else:
            pair.train([1, 2])


@pytest.mark.parametrize("change", [between_steps, by_loading, by_adding])
@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("Adam", "capturable", True),
        ("SGD", "differentiable", True),
        ("SGD", DECOUPLED, True),
        ("LAMB", DECOUPLED, False),
        ("Lion", "amsgrad", True),
        ("MicroAdam", "maximize", True),
        ("MFAC", "m", 4),
        ("AdamW", "clip_norm", 1),
        ("AdamW", "weight_decay", None),
        ("AdamW", "eps", -1),
    ],
)
def test_what_would_go_unheeded_is_refused(options, param, change, kind, key, value):
    own = {"m": 2} if kind == "MFAC" else {}
    optimizer = getattr(numd.torch, kind)([param], lr=0.1, **own, **options)
    if change is between_steps:
        change(optimizer, key, value)
    with pytest.raises(ValueError, match=key):
        step_by(optimizer, 1) if change is between_steps else change(optimizer, key, value)
    assert (param.item(), optimizer.steps) == (1, 0)


def test_a_switch_that_was_just_turned_on_survives_a_checkpoint(options, device):
    first, second = (Twins(device, options | {"name": name}).ours for name in "ab")
    first.train([0]).optimizer.param_groups[0]["amsgrad"] = 1
    load(second, checkpoint(first))
    assert_same(second.train([1, 2]).weights, first.train([1, 2]).weights)


def test_loaded_accumulator_value_holds_before_the_first_step(options, param):
    optimizer = numd.torch.Adagrad([param], lr=1, **options)
    by_loading(optimizer, "initial_accumulator_value", 3)
    step_by(optimizer, 1)
    assert param.item() == pytest.approx(0.5)


@pytest.mark.parametrize(
    "given",
    [
        dict(betas=np.array([0.5, 0.75]), lr=np.float32(0.25), amsgrad=np.True_),
        dict(betas=torch.tensor([0.5, 0.75]), lr=torch.tensor([0.25]), amsgrad=1),
        dict(betas=[np.float64(0.5), torch.tensor(0.75)], lr=np.array(0.25), amsgrad=True),
    ],
)
def test_hyperparameters_of_numpys_and_torchs(options, device, given):
    pair = Twins(device, options, betas=(0.5, 0.75), lr=0.25, amsgrad=True)
    pair.ours.optimizer = numd.torch.AdamW(pair.ours.model.parameters(), **given, **options)
    load(pair.ours, checkpoint(pair.train([0, 1]).ours))
    pair.train([2])
