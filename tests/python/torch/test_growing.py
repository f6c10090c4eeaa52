"""Parameters that join a run: no failure at any request of that loses weights or state."""

import itertools
import threading
from contextlib import suppress

import numd.torch
import pytest
import torch
from numd._http import Transport
from numd.torch import _ownership
from snapshot_files import crash
from twins import Trainer, assert_same, make_model

KINDS = {
    "AdamW": dict(state="blockwise8", min_8bit_size=64),
    "SparseMFAC": dict(m=3, damp=0.1, density=0.5),
}


class Outage:
    """From request number `first` on, the daemon is out of reach. That request itself may arrive,
    and then only its reply is lost."""

    def __init__(self, monkeypatch, first, arrives):
        self.struck = False
        numbers, deliver = itertools.count(), Transport._deliver

        def failing(transport, request):
            if threading.current_thread() is not threading.main_thread():  # a heartbeat
                return deliver(transport, request)
            number = next(numbers)
            if number < first:
                return deliver(transport, request)
            if number == first and arrives:
                with deliver(transport, request) as reply:
                    reply.read()
            self.struck = True
            raise numd.ConnectionFailed("out of reach")

        monkeypatch.setattr(Transport, "_deliver", failing)


class Script:
    """Trains the last layer, and then the first as well, which it either adds or unfreezes."""

    def __init__(self, kind, how, options, device, **more):
        self._adds = how == "add"
        model = self._model = make_model(device)
        model[0].requires_grad_(self._adds)
        layers = [model[2]] if self._adds else [model[0], model[2]]
        groups = [{"params": layer.parameters()} for layer in layers]
        optimizer = getattr(numd.torch, kind)(groups, lr=0.01, **KINDS[kind], **options, **more)
        self.trainer = Trainer(model, optimizer)

    def grow(self):
        self._model.zero_grad()
        if self._adds:
            self.trainer.optimizer.add_param_group({"params": self._model[0].parameters()})
        else:
            self._model.requires_grad_(True)
            self.trainer.train([2])

    def finish(self):
        trainer = self.trainer.train(range(self.trainer.optimizer.steps, 5))
        return trainer.weights, trainer.optimizer.state_dict()["state"]


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("how", ["add", "thaw"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_at_any_request_loses_nothing(options, device, kind, how, arrives, dies):
    def begun():
        script = Script(kind, how, options, device, resume=False)
        script.trainer.train(range(2))
        return script

    undisturbed = begun()
    undisturbed.grow()
    expected = undisturbed.finish()

    for first in itertools.count():
        script = begun()
        with pytest.MonkeyPatch.context() as monkeypatch:
            outage = Outage(monkeypatch, first, arrives)
            with suppress(numd.ConnectionFailed):
                script.grow()
        if not outage.struck:
            break
        if dies:
            _ownership._owners.clear()
            script = Script(kind, how, options, device, resume=True)
        if script.trainer.optimizer.steps == 2:
            script.grow()
        script.trainer.model.requires_grad_(True)
        assert_same(script.finish(), expected)
    assert first >= 3


def test_a_group_whose_reply_was_lost_must_be_added_again(options, device, monkeypatch):
    set_groups = numd.Optimizer.set_groups

    def unanswered(remote, groups):
        monkeypatch.setattr(numd.Optimizer, "set_groups", set_groups)
        set_groups(remote, groups)
        raise numd.ConnectionFailed("out of reach")

    script = Script("AdamW", "add", options, device)
    before = script.trainer.train(range(2)).weights
    monkeypatch.setattr(numd.Optimizer, "set_groups", unanswered)
    with pytest.raises(numd.ConnectionFailed):
        script.grow()
    with pytest.raises(numd.Conflict, match="repeat that call"):
        script.trainer.train([2])
    assert_same(script.trainer.weights, before)
    script.grow()
    assert script.trainer.train([2]).optimizer.steps == 3


def test_the_state_stays_in_the_daemon(relayed, relay, device):
    script = Script("AdamW", "add", dict(client=relayed, name="run"), device)
    script.trainer.train(range(2))
    script.grow()
    assert (relay.count("/groups"), relay.count("/state")) == (1, 0)


def test_state_that_was_loaded_is_not_given_up_to_make_room(start_daemon, device):
    options = dict(client=start_daemon("--memory", "88MiB").client(), name="run")
    param = torch.zeros(2048, 2048, device=device)
    optimizer = numd.torch.AdamW([param], **options)
    saved = optimizer.state_dict()
    ones = torch.ones(param.shape)
    saved["state"] = {0: dict(step=torch.tensor(0.0), exp_avg=ones, exp_avg_sq=ones)}
    optimizer.load_state_dict(saved)
    with pytest.raises(numd.QuotaExceeded):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"][0]["exp_avg"], ones)


def take_step(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.ones_like(param) if param.requires_grad else None
    optimizer.step()


def holdings(client):
    """The listing comes first, since it waits for a queued step and the end of its workspace."""
    return client.buffers(), client.info()["memory_used"]


@pytest.mark.parametrize("transport", ["map", "send"])
@pytest.mark.parametrize(
    ("sizes", "lr", "refusal"),
    [
        ([2_500_000], 0.1, numd.QuotaExceeded),  # for its state
        ([10, 8_000_000], 0.1, numd.QuotaExceeded),  # for its second weight
        ([10], -1, numd.BadArgument),
    ],
)
def test_a_refused_group_leaves_the_daemon_as_it_was(
    start_daemon, device, transport, sizes, lr, refusal
):
    client = start_daemon("--memory", "24MiB").client()
    first = torch.ones(50, device=device, requires_grad=True)
    optimizer = numd.torch.AdamW([first], client=client, name="run", transport=transport)
    take_step(optimizer)
    before = holdings(client)
    params = [torch.full([size], 3.0, device=device, requires_grad=True) for size in sizes]
    with pytest.raises(refusal):
        optimizer.add_param_group({"params": params, "lr": lr})
    assert holdings(client) == before
    optimizer.add_param_group({"params": torch.ones(7, device=device, requires_grad=True)})
    take_step(optimizer)
    assert optimizer.transport == transport and all((param == 3).all() for param in params)


@pytest.mark.parametrize("reruns", [False, True])
def test_buffers_that_a_killed_trainer_left_are_deleted(options, client, device, reruns):
    first, second = (torch.ones(size, device=device, requires_grad=True) for size in (5, 7))
    optimizer = numd.torch.AdamW([first], **options)
    before = client.buffers()
    for name in ("1", "1.grad", "2"):
        client.zeros(f"torch/run/{name}", 100, "f32", mappable=True)
    if reruns:
        optimizer = numd.torch.AdamW([first], resume=True, **options)
        assert client.buffers() == before
    optimizer.add_param_group({"params": [second]})
    take_step(optimizer)
    assert {buffer.shape for buffer in client.buffers()} == {(5,), (7,)}


def test_a_rerun_can_repeat_a_group_that_was_refused(options, device):
    Script("AdamW", "add", options, device).grow()
    script = Script("AdamW", "add", options, device, resume=True)
    with pytest.raises(numd.BadArgument, match="lr"):
        script.trainer.optimizer.add_param_group(
            {"params": script.trainer.model[0].parameters(), "lr": -1}
        )
    script.grow()
    assert script.trainer.train([0]).optimizer.steps == 1


@pytest.mark.parametrize("transport", ["map", "send"])
@pytest.mark.parametrize("how", ["add", "thaw", "add and die"])
def test_resuming_brings_back_parameters_that_a_crash_lost(keeping, device, transport, how):
    daemon = keeping()
    client = daemon.client()
    options = dict(client=client, name="run", transport=transport)
    first = torch.ones(5, device=device, requires_grad=True)
    second = torch.ones(7, device=device, requires_grad=how != "thaw")
    optimizer = numd.torch.AdamW([first, second] if how == "thaw" else [first], **options)
    take_step(optimizer)
    client.snapshot()
    saved = first.detach().clone()
    if how == "thaw":
        second.requires_grad_(True)
    else:
        optimizer.add_param_group({"params": [second]})
    take_step(optimizer)
    latest = second.detach().clone()
    crash(daemon, client)
    if how == "add and die":
        _ownership._owners.clear()

    groups = [[first, second]] if how == "thaw" else [[first], [second]]
    with pytest.raises(numd.Exists, match="resume=True"):
        numd.torch.AdamW([{"params": params} for params in groups], **options)
    optimizer = numd.torch.AdamW([{"params": params} for params in groups], resume=True, **options)
    assert torch.equal(first, saved) and torch.equal(second, latest)
    take_step(optimizer)
    assert optimizer.steps == 2 and (second < latest).all()


def test_resuming_does_not_take_a_larger_model_for_the_runs(options, device):
    numd.torch.AdamW(make_model(device).parameters(), **options)
    larger = make_model(device) + make_model(device)
    with pytest.raises(numd.Conflict, match="trains torch/run/4"):
        numd.torch.AdamW(larger.parameters(), resume=True, **options)
