"""A tiny model, and two copies of it that are trained side by side."""

import io
from dataclasses import dataclass

import numd.torch
import torch
from torch import nn


def make_model(device, seed=0, width=16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8)).to(device)


def loss_of(model, batch):
    like = next(model.parameters())
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(batch)).to(like)
    return (model(x) - x.flip(1)).square().mean()


def weights_of(model):
    return [param.detach().cpu().clone() for param in model.parameters()]


def assert_same(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@dataclass
class Trainer:
    model: nn.Module
    optimizer: torch.optim.Optimizer

    def backward(self, batch):
        loss_of(self.model, batch).backward()

    def train(self, batches):
        for batch in batches:
            self.optimizer.zero_grad()
            self.backward(batch)
            self.optimizer.step()
        return self

    @property
    def weights(self):
        return weights_of(self.model)


def adamw(model, options, **more):
    return Trainer(model, numd.torch.AdamW(model.parameters(), **{"lr": 0.01, **options, **more}))


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def checkpoint(trainer):
    return through_a_file([trainer.model.state_dict(), trainer.optimizer.state_dict()])


def load(trainer, saved):
    trainer.model.load_state_dict(saved[0])
    trainer.optimizer.load_state_dict(saved[1])
    return trainer


class Twins:
    """Iterating gives both trainers. `params` picks what the optimizer gets from the model."""

    def __init__(
        self, device, options, kind="AdamW", build=make_model, params=nn.Module.parameters, **hyper
    ):
        hyper.setdefault("lr", 0.01)
        theirs, ours = build(device), build(device)
        self.theirs = Trainer(theirs, getattr(torch.optim, kind)(params(theirs), **hyper))
        self.ours = Trainer(ours, getattr(numd.torch, kind)(params(ours), **hyper, **options))

    def __iter__(self):
        return iter((self.theirs, self.ours))

    def train(self, batches):
        for trainer in self:
            trainer.train(batches)
        self.check()
        return self

    def check(self):
        assert_same(self.ours.weights, self.theirs.weights, 2e-5)


def step_with_mean(trainer, batches):
    """What workers with one of these batches each should do: sum in order, and then divide."""
    params = list(trainer.model.parameters())
    sums = None
    for batch in batches:
        grads = torch.autograd.grad(loss_of(trainer.model, batch), params)
        sums = grads if sums is None else [a + b for a, b in zip(sums, grads, strict=True)]
    for param, total in zip(params, sums, strict=True):
        # On a GPU, torch would multiply by the reciprocal of a plain number.
        param.grad = total / torch.full_like(total, len(batches))
    trainer.optimizer.step()


def fail_once(monkeypatch, owner, method, *, after, then=None):
    """The next call is interrupted, before or after it has taken effect. `then` may raise first."""
    real = getattr(owner, method)

    def failing(*arguments, **keywords):
        monkeypatch.setattr(owner, method, real)
        if after:
            real(*arguments, **keywords)
        if then:
            then()
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, method, failing)


def step_by(optimizer, *grads):
    """One step for each number, with that as every gradient. Ends without gradients."""
    for grad in grads:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.full_like(param, grad)
        optimizer.step()
        optimizer.zero_grad()
