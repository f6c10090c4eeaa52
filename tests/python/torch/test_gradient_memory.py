"""Large gradients lie in the daemon's memory, and no way of using them can tell.

Each case runs under torch's SGD and numd's, with a rate that leaves no rounding to differ in.
"""

import copy
import gc
import pickle
import weakref

import numd.torch
import pytest
import torch
import torch.distributed as dist
from numd.torch import _gradients
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from twins import assert_same

WIDTH, RATE = 512, 2**-4


@pytest.fixture(autouse=True)
def small_gradients_count(monkeypatch):
    monkeypatch.setattr(_gradients, "_UNHOOKED_BYTES", 0)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, batch, both=True):
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(batch))
        x = self.first(x.to(self.first.weight)).tanh()
        return (self.second(x) if both else x).square().mean()


def make(device, client=None):
    torch.manual_seed(0)
    model = Branches().to(device)
    if client is None:
        return model, torch.optim.SGD(model.parameters(), lr=RATE)
    return model, numd.torch.SGD(model.parameters(), lr=RATE, client=client, name="run")


def is_daemons(grad):
    return not grad.untyped_storage().resizable()


def finish(optimizer, **keywords):
    optimizer.step()
    optimizer.zero_grad(**keywords)


CASES = {}


def case(function):
    """It takes a model and its optimizer, and may yield tensors, which must match too."""
    CASES[function.__name__] = function
    return function


@case
def accumulation(model, optimizer):
    for step in range(3):
        for part in range(3):
            model(3 * step + part).backward()
        yield model.first.weight.grad
        finish(optimizer, set_to_none=step != 1)


@case
def unused_parameters(model, optimizer):
    for step in range(4):
        model(step, both=step % 2 == 0).backward()
        yield torch.tensor(model.second.weight.grad is None)
        finish(optimizer)


@case
def gradients_that_are_kept(model, optimizer):
    kept = []
    for step in range(3):
        model(step).backward()
        kept.append(model.first.weight.grad)
        finish(optimizer, set_to_none=True)
        yield from kept


@case
def gradients_that_are_swapped_and_transposed(model, optimizer):
    first, second = model.first.weight, model.second.weight
    model(0).backward()
    first.grad, second.grad = second.grad, first.grad
    optimizer.step()
    yield from (first.grad, second.grad)
    optimizer.zero_grad()
    model(1).backward()
    first.grad = first.grad.T
    optimizer.step()
    yield first.grad


@case
def hooks_of_the_users(model, optimizer):
    seen, weight = [], model.first.weight
    weight.register_hook(seen.append)
    weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad))
    model.second.weight.register_hook(lambda grad: 2 * grad)
    for step in range(3):
        model(step).backward()
        seen[-1].mul_(3).detach_()
        finish(optimizer)
        yield from seen


@case
def gradients_that_are_only_returned(model, optimizer):
    weight = model.first.weight
    (plain,) = torch.autograd.grad(model(0), weight)
    (live,) = torch.autograd.grad(model(1), weight, create_graph=True)
    scales = torch.tensor([1.0, 2.0]).to(weight)
    (batched,) = torch.autograd.grad(model(2), weight, scales, is_grads_batched=True)
    live.square().sum().backward()
    finish(optimizer)
    yield from (plain, live, batched)


@case
def a_flat_buffer_of_the_users(model, optimizer):
    flat = torch.zeros(2, WIDTH, WIDTH).to(model.first.weight)
    model.first.weight.grad, model.second.weight.grad = flat
    for step in range(2):
        model(step).backward()
        flat.mul_(2)
        optimizer.step()
        yield flat


@case
def copies_of_the_model(model, optimizer):
    model(0).backward()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.zero_grad()
        other(1).backward()
        yield other.first.weight.grad
    finish(optimizer)


def distributed(model, optimizer, **keywords):
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, **keywords)
    for step in range(4):
        if step % 2:
            with wrapped.no_sync():
                wrapped(10 + step).backward()
        wrapped(step, both=step != 2).backward()
        finish(optimizer)
        yield model.second.weight


@case
def ddp(model, optimizer):
    return distributed(model, optimizer)


@case
def ddp_with_bucket_views(model, optimizer):
    return distributed(model, optimizer, gradient_as_bucket_view=True)


@pytest.fixture
def lone_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_torchs(client, device, name, request):
    if name.startswith("ddp"):
        request.getfixturevalue("lone_rank")

    def run(model, optimizer):
        seen = [each.detach().clone() for each in CASES[name](model, optimizer)]
        return seen, list(model.parameters())

    assert_same(run(*make(device, client)), run(*make(device)))


def test_large_gradients_are_held_once(client, device):
    model, optimizer = make(device, client)
    for step in range(3):
        model(step).backward()
        model(step).backward()
        assert is_daemons(model.first.weight.grad) and is_daemons(model.second.weight.grad)
        finish(optimizer)


@pytest.mark.parametrize(("allowed", "held_twice"), [(0, {1, 8}), (400, {1, 8, 41, 50})])
def test_only_the_smallest_are_held_twice(client, device, monkeypatch, allowed, held_twice):
    monkeypatch.setattr(_gradients, "_UNHOOKED_BYTES", allowed)
    params = [nn.Parameter(torch.ones(size, device=device)) for size in (50, 1, 200, 8, 41)]
    _optimizer = numd.torch.SGD(params, client=client)
    sum(param.square().sum() for param in params).backward()
    assert {len(param) for param in params if not is_daemons(param.grad)} == held_twice


def test_an_optimizer_that_has_lost_its_name_leaves_the_buffers_alone(client, device):
    old_model, _old_optimizer = make(device, client)
    model = copy.deepcopy(old_model)
    _optimizer = numd.torch.SGD(model.parameters(), client=client, name="run", resume=True)
    model(0).backward()
    expected = model.first.weight.grad.clone()
    old_model(1).backward()
    assert_same(model.first.weight.grad, expected)


def test_the_hooks_keep_nothing_alive_and_go_with_the_optimizer(client, device):
    model, optimizer = make(device, client)
    gc.disable()
    try:
        del optimizer
        assert not model.first.weight._backward_hooks
        weight = weakref.ref(model.first.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
