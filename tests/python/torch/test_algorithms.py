"""Each class, and each of numd's options, reaches the daemon as what it says."""

import inspect

import numd.torch
import pytest
import torch
from twins import Trainer, adamw, assert_same, make_model

CASES = [
    ("SGD", {}),
    ("SGD", dict(momentum=0.9, dampening=0.1, weight_decay=0.1, maximize=True)),
    ("SGD", dict(momentum=0.9, nesterov=True)),
    ("Adam", dict(betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1, amsgrad=True)),
    ("Adam", dict(weight_decay=0.1, decoupled_weight_decay=True)),
    ("AdamW", dict(fused=True)),
    ("RMSprop", dict(lr=1e-3, alpha=0.9, momentum=0.5, centered=True, weight_decay=0.1)),
    ("Adagrad", dict(lr_decay=0.1, initial_accumulator_value=0.2)),
]


@pytest.mark.parametrize(("kind", "hyper"), CASES)
def test_follows_torch(twins, kind, hyper):
    pair = twins(kind, **hyper).train(range(10))
    assert pair.ours.optimizer.steps == 10


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_has_torchs_signature(kind):
    def arguments(module):
        found = inspect.signature(getattr(module, kind)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found if each.name != "options"]

    assert arguments(numd.torch) == arguments(torch.optim)


@pytest.mark.parametrize(
    ("kind", "hyper", "start", "grad", "expected"),
    [
        ("AdamW", dict(weight_decay=0.5), [1], [1], [0.85]),
        ("Lion", dict(weight_decay=0.5), [1], [-0.01], [1.05]),
        ("LAMB", dict(max_unorm=0.1), [3, 4], [1, 1], [2.96464, 3.96464]),
        ("LAMB", {}, [0.3, 0.4], [1, 1], [0.264645, 0.364645]),
        ("LARS", dict(momentum=0.9), [3, 4], [3, 4], [2.994, 3.992]),
        ("AdEMAMix", dict(betas=(0.9, 0.99, 0.9), t_alpha=5), [1], [2], [0.89 * 0.999]),
        ("SGD", dict(skip_zeros=True, weight_decay=1), [1, 1], [0, 1], [1, 0.8]),
        ("SGD", dict(clip_norm=1), [0, 0], [3, 4], [-0.06, -0.08]),
    ],
)
def test_one_step_by_hand(options, device, kind, hyper, start, grad, expected):
    param = torch.tensor(start, dtype=torch.float32, device=device)
    optimizer = getattr(numd.torch, kind)([param], lr=0.1, **hyper, **options)
    param.grad = torch.tensor(grad).to(param)
    optimizer.step()
    assert param.tolist() == pytest.approx(expected, abs=1e-5)
    assert optimizer.grad_norm == pytest.approx(param.grad.norm().item())


def test_percentile_clipping_tames_a_spike(options, device):
    param = torch.zeros((), device=device)
    optimizer = numd.torch.SGD([param], lr=1, percentile_clipping=5, **options)
    for size in (1.0, 1000.0):
        param.grad = torch.full_like(param, size)
        optimizer.step()
    assert param.item() == pytest.approx(-2)


@pytest.mark.parametrize(("master", "expected"), [(True, 0.9), (False, 1)])
def test_master_weights_add_up_small_updates(options, device, master, expected):
    param = torch.ones(3, dtype=torch.bfloat16, device=device)
    optimizer = numd.torch.SGD([param], master=master, **options)
    param.grad = torch.ones_like(param)
    for _ in range(100):
        optimizer.step()
    assert param.tolist() == pytest.approx([expected] * 3, abs=0.002)


def test_8bit_paged_state_is_small_and_close(options, device, client):
    exact = adamw(make_model(device, width=512), options, name="exact").train(range(3))
    small = adamw(
        make_model(device, width=512), options, state="blockwise8", min_8bit_size=0, paged=True
    ).train(range(3))
    assert_same(small.weights, exact.weights, 0.01)
    ours, full = (client.optimizer(name).describe() for name in ("run", "exact"))
    assert ours["paged"]
    assert ours["state_bytes"] < 0.3 * full["state_bytes"]


def test_non_finite_gradient_is_refused_unless_check_is_off(options, device):
    trainer = adamw(make_model(device), options, wait=True).train([0])
    before = trainer.weights
    trainer.model[0].bias.grad[1] = torch.nan
    with pytest.raises(numd.NonFiniteGradient, match="torch/run/1"):
        trainer.optimizer.step()
    assert_same(trainer.weights, before)
    assert trainer.optimizer.steps == 1
    trainer.optimizer.check = False
    trainer.optimizer.step()
    assert trainer.model[0].bias[1].isnan()


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (dict(lr=-1), ValueError, "lr"),
        (dict(state="int4"), ValueError, "state"),
        (dict(capturable=True), ValueError, "capturable"),
        (dict(transport="post"), ValueError, "transport"),
        (dict(clipnorm=1), TypeError, "clipnorm"),
        (dict(client="localhost"), TypeError, "numd.Client"),
        (dict(name="a/b"), ValueError, "name"),
    ],
)
def test_bad_arguments(client, device, mistake, error, words):
    with pytest.raises(error, match=words):
        adamw(make_model(device), {"client": client, "name": "run"}, **mistake)
    assert client.buffers() == []


def test_bad_parameters(options, device):
    with pytest.raises(TypeError, match="float64"):
        adamw(make_model(device).double(), options)
    with pytest.raises(TypeError, match="memory of its own"):
        adamw(make_model("meta"), options)
    model = make_model(device, width=8)
    with pytest.raises(ValueError, match="state is an option of the whole optimizer"):
        numd.torch.AdamW([{"params": model.parameters(), "state": "static8"}], **options)
    model[2].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match="same memory"):
        Trainer(model, numd.torch.SGD(model.parameters(), **options))
