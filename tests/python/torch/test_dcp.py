"""torch.distributed.checkpoint neither steps the optimizer nor loses its state."""

import numd.torch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from twins import Trainer, assert_same, make_model, step_by
from window_rules import SMALL

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

KINDS = {
    "sgd": ("SGD", dict(lr=0.1, momentum=0.9, dampening=0.5, percentile_clipping=50)),
    "sgd8": ("SGD", dict(lr=0.1, momentum=0.9, dampening=0.5, state="static8", min_8bit_size=99)),
    "adamw": ("AdamW", dict(lr=0.01, amsgrad=True)),
    "adamw8": ("AdamW", dict(lr=0.01, state="blockwise8", min_8bit_size=99)),
    "rmsprop": ("RMSprop", {}),
    "adagrad": ("Adagrad", dict(initial_accumulator_value=0.5, lr_decay=0.1)),
    "microadam": ("MicroAdam", SMALL["microadam"]),
    "mfac": ("MFAC", SMALL["mfac"]),
    "sparse_mfac": ("SparseMFAC", SMALL["sparse_mfac"]),
}
flattened_or_not = pytest.mark.parametrize("flat", [False, True])


@pytest.fixture
def make(client, device):
    def trainer(kind, name, dtype=torch.float32, **more):
        model = make_model(device).to(dtype)
        title, hyper = KINDS[kind]
        made = getattr(numd.torch, title)(
            model.parameters(), client=client, name=name, **hyper | more
        )
        return Trainer(model, made)

    return trainer


def get(trainer, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return get_optimizer_state_dict(trainer.model, trainer.optimizer, options=options)


def put(trainer, saved, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    set_optimizer_state_dict(trainer.model, trainer.optimizer, saved, options=options)


def carry(source, target, folder, flat=False):
    dcp.save(get(source, flat), checkpoint_id=folder)
    target.model.load_state_dict(source.model.state_dict())
    saved = get(target, flat)
    dcp.load(saved, checkpoint_id=folder)
    put(target, saved, flat)


def test_saving_takes_no_step(options, device):
    model = nn.ParameterList([torch.zeros(1, device=device), torch.zeros(0, device=device)])
    trainer = Trainer(model, numd.torch.SGD(model.parameters(), lr=1, momentum=0.5, **options))
    get(trainer)
    assert not trainer.optimizer.state
    step_by(trainer.optimizer, 1)
    put(trainer, get(trainer))
    step_by(trainer.optimizer, 0)
    assert (model[0].item(), trainer.optimizer.steps) == (-1.5, 2)


@flattened_or_not
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_resumes_bit_for_bit(make, tmp_path, kind, steps, flat):
    dtype = torch.bfloat16 if kind == "adamw8" else torch.float32
    plain, first, second = (make(kind, name, dtype) for name in ("plain", "first", "second"))
    first.train(range(steps)).optimizer.zero_grad()
    if steps:
        second.backward(0)  # With gradients, DCP takes it that there is state to load into.
    else:
        second.train([9])
    carry(first, second, tmp_path, flat)
    expected = plain.train(range(6)).weights
    for trainer in (first, second):
        assert trainer.optimizer.steps == steps
        assert_same(trainer.train(range(steps, 6)).weights, expected)


def test_optimizer_given_to_dcp_itself(make, tmp_path):
    first, second = make("adamw8", "first").train(range(2)), make("adamw8", "second")
    dcp.save({"model": first.model, "optimizer": first.optimizer}, checkpoint_id=tmp_path)
    dcp.load({"model": second.model, "optimizer": second.optimizer}, checkpoint_id=tmp_path)
    assert_same(second.train([2]).weights, first.train([2]).weights)


@flattened_or_not
def test_slots_that_no_step_has_set_stay_unset(make, tmp_path, flat):
    first, second = make("sgd", "first", momentum=0).train(range(2)), make("sgd", "second")
    first.optimizer.param_groups[0]["momentum"] = 0.9
    del first.optimizer.state[first.model[0].bias]
    carry(first, second, tmp_path, flat)
    assert_same(second.train([2, 3]).weights, first.train([2, 3]).weights)


def test_steps_outlast_the_parameters_own_counts(make, tmp_path):
    first, second = make("adamw", "first").train(range(2)), make("adamw", "second")
    first.optimizer.state.clear()
    carry(first.train([2]), second, tmp_path)
    assert second.optimizer.steps == 3


def test_parameter_that_thaws_before_the_load(make, options, device, tmp_path):
    first, model = make("adamw", "first").train(range(2)), make_model(device)
    model[0].requires_grad_(False)
    second = Trainer(model, numd.torch.AdamW(model.parameters(), amsgrad=True, **options))
    model.requires_grad_(True)
    carry(first, second, tmp_path)
    assert_same(second.train([2]).weights, first.train([2]).weights)


@pytest.mark.parametrize(
    ("kind", "other", "words"),
    [
        ("adamw", dict(master=False), "master=True"),
        ("sgd", dict(momentum=0), "has momentum_buffer"),
    ],
)
def test_unfit_checkpoint_is_refused(make, tmp_path, kind, other, words):
    with pytest.raises(ValueError, match=words):
        carry(make(kind, "first").train([0]), make(kind, "second", **other), tmp_path)


@pytest.mark.parametrize("title", ["AdamW", "SGD"])
@pytest.mark.parametrize("package", [torch.optim, numd.torch])
def test_codes_and_floats_are_never_cast_to_each_other(make, client, tmp_path, package, title):
    coded = make(f"{title.lower()}8", None).train([0])
    model = make_model(coded.model[0].weight.device)
    hyper = {"momentum": 0.9} if title == "SGD" else {}
    hyper |= {"client": client} if package is numd.torch else {}
    plain = Trainer(model, getattr(package, title)(model.parameters(), **hyper)).train([0])
    for folder, source, target in ("a", coded, plain), ("b", plain, coded):
        dcp.save(get(source), checkpoint_id=tmp_path / folder)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*\[0, 8\]"):
            dcp.load(get(target), checkpoint_id=tmp_path / folder, planner=planner)


def test_8bit_state_loads_without_a_header(make):
    first, second = make("adamw8", "first").train(range(2)), make("adamw8", "second")
    saved = first.optimizer.state_dict()
    del saved["numd"]
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(saved)
    assert_same(second.train([2]).weights, first.train([2]).weights)


def test_moves_from_torch_and_back(twins):
    pair = twins()
    for batches, (source, target) in (([0, 1], pair), ([3, 4], [*pair][::-1]), ([6, 7], pair)):
        put(target, get(source.train(batches)))
        target.model.load_state_dict(source.model.state_dict())
        pair.train([batches[-1] + 1])
    assert pair.ours.optimizer.steps == 9


def load_into_own_state_dict(source, target, folder):
    dcp.save(source.train(range(2)).optimizer.state_dict(), checkpoint_id=folder)
    saved = target.optimizer.state_dict()
    dcp.load(saved, checkpoint_id=folder)
    target.optimizer.load_state_dict(saved)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_that_had_no_arrays_to_fill_is_refused(make, kind, tmp_path):
    with pytest.raises(ValueError, match="get_state_dict"):
        load_into_own_state_dict(make(kind, "a"), make(kind, "b"), tmp_path)


def test_plain_sgd_has_no_arrays_to_lose(make, tmp_path):
    plain = dict(momentum=0, dampening=0, percentile_clipping=100)
    target = make("sgd", "b", **plain)
    load_into_own_state_dict(make("sgd", "a", **plain), target, tmp_path)
    assert target.optimizer.steps == 2
