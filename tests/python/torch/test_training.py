"""What training loops do to an optimizer and its model, each beside torch.optim."""

import numd.torch
import pytest
import torch
from torch import nn
from twins import adamw, assert_same, loss_of, make_model


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_one_cycle_changes_rate_and_momentum(twins, kind):
    pair = twins(kind)
    for trainer in pair:
        schedule = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.05, total_steps=10)
        for batch in range(9):
            trainer.train([batch])
            schedule.step()
    pair.check()


def test_tensor_rate(twins):
    rate = torch.tensor(0.01)
    pair = twins(lr=rate).train([0])
    rate.fill_(0.1)
    pair.train([1])


def test_groups_of_named_parameters(twins, client):
    def groups(model):
        return [
            {"params": model[0].named_parameters(), "lr": 0.1, "name": "first"},
            {"params": model[2].named_parameters(), "weight_decay": 0.5},
        ]

    pair = twins(params=groups).train(range(3))
    assert_same(torch.from_numpy(client.get("torch/run/weight")), pair.ours.weights[0])
    assert_same(torch.from_numpy(client.get("torch/run/weight#2")), pair.ours.weights[2])


def test_empty_groups_and_parameters(twins, device):
    def groups(model):
        nothing = torch.zeros(0, device=device, requires_grad=True)
        return [{"params": [], "lr": 1.0}, {"params": [nothing, *model.parameters()]}]

    twins(params=groups).train(range(3))


@pytest.mark.parametrize(
    ("kind", "hyper"),
    [("AdamW", {}), ("SGD", dict(momentum=0.9)), ("RMSprop", dict(lr=1e-3))],
)
def test_add_param_group(twins, kind, hyper):
    pair = twins(kind, params=lambda model: model[0].parameters(), **hyper).train(range(3))
    for trainer in pair:
        trainer.optimizer.add_param_group({"params": trainer.model[2].parameters(), "lr": 0.05})
    assert pair.train(range(3, 6)).ours.optimizer.steps == 6


def test_refused_group_changes_nothing(twins):
    pair = twins(params=lambda model: model[0].parameters()).train(range(2))
    with pytest.raises(ValueError, match="lr"):
        pair.ours.optimizer.add_param_group({"params": pair.ours.model[2].parameters(), "lr": -1})
    pair.train(range(2, 4))


def test_editing_a_groups_parameters_is_refused(options, device):
    trainer = adamw(make_model(device), options)
    trainer.optimizer.param_groups[0]["params"].pop()
    with pytest.raises(RuntimeError, match="add_param_group"):
        trainer.train([0])


def test_tied_weights(twins):
    def tied(device):
        model = make_model(device, width=8)
        model[2].weight = model[0].weight
        return model

    twins(build=tied).train(range(3))


CLEARINGS = [
    lambda trainer: trainer.optimizer.zero_grad(set_to_none=False),
    lambda trainer: trainer.model.zero_grad(),
    lambda trainer: trainer.optimizer.zero_grad(set_to_none=False),
    lambda trainer: trainer.model.zero_grad(set_to_none=False),
    lambda trainer: trainer.optimizer.zero_grad(),
    lambda trainer: None,
]


def test_accumulation_and_clipping_with_every_way_to_clear(twins):
    pair = twins("SGD", lr=0.1)
    for trainer in pair:
        for step, clear in enumerate(CLEARINGS * 2):
            trainer.backward(2 * step)
            trainer.backward(2 * step + 1)
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.5)
            trainer.optimizer.step()
            clear(trainer)
    pair.check()


@pytest.mark.parametrize("clear", CLEARINGS[:2])
def test_parameter_without_gradient_is_skipped(twins, clear):
    pair = twins().train(range(2))
    for trainer in pair:
        clear(trainer)
        trainer.model[0](torch.ones_like(trainer.model[2].bias)).sum().backward()
        trainer.optimizer.step()
    pair.check()
    pair.train(range(2, 4))


def test_step_without_any_gradient_does_nothing(twins):
    pair = twins().train([0])
    pair.ours.model.zero_grad()
    pair.ours.optimizer.step()
    assert pair.ours.optimizer.steps == 1
    pair.check()


def test_frozen_parameters_stay_out_until_they_thaw(twins, client):
    def half_frozen(device):
        model = make_model(device)
        model[0].requires_grad_(False)
        return model

    pair = twins(build=half_frozen).train(range(3))
    assert client.optimizer("run").describe()["params"] == ["torch/run/2", "torch/run/3"]
    for trainer in pair:
        trainer.model[0].requires_grad_(True)
        trainer.model[2].bias.requires_grad_(False)
    pair.train(range(3, 6))


def test_sparse_gradient_is_refused(options, device):
    table = nn.Embedding(5, 3, sparse=True, device=device)
    optimizer = numd.torch.SGD(table.parameters(), **options)
    table(torch.tensor([1], device=device)).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        optimizer.step()


def test_closure(twins):
    def step(trainer):
        def closure():
            loss = loss_of(trainer.model, 0)
            loss.backward()
            return loss

        with torch.no_grad():
            return trainer.optimizer.step(closure)

    pair = twins()
    assert_same(step(pair.ours), step(pair.theirs), 1e-6)
    pair.check()


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler(twins, device, unscale):
    pair = twins("SGD", momentum=0.9)
    for trainer in pair:
        scaler = torch.amp.GradScaler(device, init_scale=1024.0)
        for batch in range(5):
            trainer.optimizer.zero_grad()
            scaler.scale(loss_of(trainer.model, batch) * (1e38 if batch == 2 else 1)).backward()
            if unscale:
                scaler.unscale_(trainer.optimizer)
            scaler.step(trainer.optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    assert pair.ours.optimizer.steps == 4
    for ours, theirs in zip(*(trainer.model.parameters() for trainer in pair), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    pair.check()


def test_autograd_notices_a_step_between_forward_and_backward(options, device):
    trainer = adamw(make_model(device), options).train([0])
    loss = loss_of(trainer.model, 1)
    trainer.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def convolution(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 2), nn.Flatten()).to(device)


def test_channels_last_keeps_its_layout(twins, client):
    pair = twins(build=lambda device: convolution(device).to(memory_format=torch.channels_last))
    pair.train(range(3))
    for trainer in pair:
        trainer.model[1].weight.data.mul_(0.5)
        trainer.optimizer.zero_grad(set_to_none=False)
        trainer.backward(3)
        trainer.optimizer.step()
    pair.check()
    assert not pair.ours.model[1].weight.is_contiguous()
    assert_same(torch.from_numpy(client.get("torch/run/0")), pair.ours.weights[0])


def replace_data(model):
    for param in model.parameters():
        param.data = param.data * 0.5


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
        lambda model: model[1].weight.data.clamp_(-0.1, 0.1),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.half().float(),
        replace_data,
    ],
    ids=["load_state_dict", "write through data", "layout", "round trip", "new data"],
)
def test_weights_changed_between_steps(twins, change):
    pair = twins(build=convolution).train(range(2))
    for trainer in pair:
        trainer.optimizer.zero_grad(set_to_none=False)
        change(trainer.model)
        trainer.backward(2)
        trainer.optimizer.step()
    pair.check()
    pair.train(range(3, 5))


def test_parameters_that_trade_memory(twins):
    pair = twins(build=lambda device: make_model(device, width=8)).train([0])
    for trainer in pair:
        first, _, last = trainer.model
        first.weight.data, last.weight.data = last.weight.data.t(), first.weight.data
    pair.train([1, 2])


def test_new_dtype_is_refused(options, device):
    trainer = adamw(make_model(device), options)
    trainer.model.bfloat16()
    with pytest.raises(RuntimeError, match="convert the model first"):
        trainer.train([0])


def test_infinite_clip_norm_only_measures(twins, options):
    options["clip_norm"] = float("inf")
    assert twins("SGD").train(range(2)).ours.optimizer.grad_norm > 0
